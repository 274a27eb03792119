# Generated from crates/model by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
  name: sandboxsessions.thimble.dev
spec:
  group: thimble.dev
  names:
    categories:
    - thimble
    kind: SandboxSession
    plural: sandboxsessions
    shortNames:
    - sbx
    singular: sandboxsession
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.tenant
      name: Tenant
      type: string
    - jsonPath: .spec.thread
      name: Thread
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.conditions[0].reason
      name: Reason
      type: string
    - jsonPath: .status.expiresAt
      name: Expires
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.template
      name: Template
      priority: 1
      type: string
    - jsonPath: .status.podName
      name: Pod
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The sandbox of one tenant's thread.
        properties:
          spec:
            description: The sandbox of one tenant's thread.
            properties:
              egress:
                description: "Omitted: the template's `egress`. Each rule must lie within one of its `egress` or `egressOnRequest`."
                items:
                  description: Has one of `cidrs`, `pods` and `hosts`.
                  properties:
                    cidrs:
                      description: |-
                        Address ranges, reached directly. A range that is wider than a private, link-local or cluster range leaves
                        that one out.
                      items:
                        maxLength: 49
                        type: string
                        x-kubernetes-validations:
                        - message: must be a range such as 203.0.113.0/24, or 203.0.113.7/32 for one address
                          rule: isCIDR(self)
                      maxItems: 64
                      minItems: 1
                      type: array
                    hosts:
                      description: Host names, exact or `*.suffix`, reached through the egress proxy.
                      items:
                        maxLength: 253
                        pattern: ^(\*\.)?([A-Za-z0-9_-]{1,63}\.)*[A-Za-z][A-Za-z0-9_-]{0,62}\.?$
                        type: string
                      maxItems: 256
                      minItems: 1
                      type: array
                    methods:
                      description: Allow only these HTTP methods. The proxy then ends TLS for these hosts.
                      items:
                        maxLength: 16
                        pattern: ^[A-Za-z]+$
                        type: string
                      maxItems: 16
                      minItems: 1
                      type: array
                    names:
                      description: The names that the sandbox may resolve for `cidrs` or `pods`.
                      items:
                        maxLength: 253
                        pattern: ^(\*\.)?([A-Za-z0-9_-]{1,63}\.)*[A-Za-z][A-Za-z0-9_-]{0,62}\.?$
                        type: string
                      maxItems: 64
                      minItems: 1
                      type: array
                    paths:
                      description: "Allow only these URL paths: `*` matches within a segment and `**` across them. The proxy then ends TLS."
                      items:
                        maxLength: 512
                        pattern: ^/[^?#]*$
                        type: string
                      maxItems: 64
                      minItems: 1
                      type: array
                    pods:
                      description: Pods of this cluster, reached directly.
                      nullable: true
                      properties:
                        labels:
                          additionalProperties:
                            type: string
                          description: "Omitted: every pod of the namespace."
                          maxProperties: 16
                          type: object
                        namespace:
                          maxLength: 63
                          pattern: ^[a-z0-9][a-z0-9.-]*$
                          type: string
                      required:
                      - namespace
                      type: object
                    ports:
                      description: |-
                        TCP ports. Omitted: 80 and 443 for `hosts`, and every port and protocol otherwise. A session's rule that omits
                        them gets those of the template's rule.
                      items:
                        format: int32
                        maximum: 65535.0
                        minimum: 1.0
                        type: integer
                      maxItems: 64
                      minItems: 1
                      type: array
                  type: object
                  x-kubernetes-validations:
                  - message: give exactly one of cidrs, pods and hosts
                    rule: "[has(self.cidrs), has(self.pods), has(self.hosts)].exists_one(given, given)"
                  - message: names go with cidrs or pods
                    rule: "!has(self.hosts) || !has(self.names)"
                  - message: methods and paths go with hosts
                    rule: has(self.hosts) || !has(self.methods) && !has(self.paths)
                maxItems: 64
                nullable: true
                type: array
              env:
                additionalProperties:
                  maxLength: 32768
                  type: string
                description: Variables for every command. The policy judges them as it does a command's own.
                maxProperties: 256
                type: object
                x-kubernetes-validations:
                - message: a name must be letters, digits or '_', not beginning with a digit
                  rule: self.all(name, name.matches('^[A-Za-z_]\\w*$'))
              idleTimeout:
                description: >-
                  After this long without work, the files are saved and the pod is released until
                  the next call.
                maxLength: 32
                nullable: true
                pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                type: string
              resources:
                description: >-
                  Up to the template's `maxResources`. CPU, memory or disk that differ from the
                  template's mean a cold start.
                properties:
                  cpu:
                    description: Cores, such as `500m` or `2`.
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  disk:
                    description: For /workspace, /tmp and the home directory together.
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  memory:
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  processes:
                    description: Processes and threads.
                    format: int32
                    maximum: 1000000.0
                    minimum: 1.0
                    type: integer
                type: object
              restrict:
                description: More policies. The strictest verdict of all wins.
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9][a-z0-9.-]*$
                  type: string
                maxItems: 16
                type: array
              snapshot:
                description: Start with the files of one of the tenant's snapshots.
                maxLength: 63
                nullable: true
                pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
                type: string
              suspended:
                description: Save the files and release the pod now. The next call sets this back to false.
                type: boolean
              template:
                description: "One of the tenant's templates. Default: its first."
                maxLength: 63
                nullable: true
                pattern: ^[a-z0-9][a-z0-9.-]*$
                type: string
              tenant:
                description: An id of a SandboxTenant.
                maxLength: 63
                pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
                type: string
              thread:
                description: Any text of up to 256 bytes. A tenant's thread has one live session.
                maxLength: 256
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: must be at most 256 bytes
                  rule: size(bytes(self)) <= 256
              ttl:
                description: How long after its creation the session ends, up to the template's `maxTtl`.
                maxLength: 32
                nullable: true
                pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                type: string
            required:
            - tenant
            - thread
            type: object
            x-kubernetes-validations:
            - fieldPath: .tenant
              message: is immutable
              rule: self.tenant == oldSelf.tenant
            - fieldPath: .thread
              message: is immutable
              rule: self.thread == oldSelf.thread
            - fieldPath: .template
              message: is immutable
              rule: "has(self.template) ? has(oldSelf.template) && self.template == oldSelf.template : !has(oldSelf.template)"
            - fieldPath: .resources
              message: is immutable
              rule: "has(self.resources) ? has(oldSelf.resources) && self.resources == oldSelf.resources : !has(oldSelf.resources)"
            - fieldPath: .snapshot
              message: is immutable
              rule: "has(self.snapshot) ? has(oldSelf.snapshot) && self.snapshot == oldSelf.snapshot : !has(oldSelf.snapshot)"
          status:
            nullable: true
            properties:
              checkpointDue:
                description: >-
                  Set by a gateway whose checkpoint went otherwise than the condition Saved says,
                  until the operator has tried one.
                nullable: true
                type: boolean
              conditions:
                default: []
                description: |-
                  Ready; Accepted, which is false while part of the spec is not granted; and Saved, which is false while saving
                  the files fails.
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              durable:
                description: Whether its files are on a volume claim. It is settled when the session starts.
                nullable: true
                type: boolean
              expiresAt:
                format: date-time
                nullable: true
                type: string
              filling:
                description: >-
                  Set until its volume claim has been given the files of `spec.snapshot`, or of a
                  backup.
                nullable: true
                type: boolean
              image:
                description: The image that the session began with, and keeps.
                nullable: true
                type: string
              incarnation:
                description: Changes when files were lost, and never repeats for a thread.
                nullable: true
                type: string
              loss:
                description: Why files were last lost, and from when they were restored.
                nullable: true
                type: string
              notices:
                description: What the first result in its last pod was to tell the agent.
                items:
                  type: string
                nullable: true
                type: array
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              phase:
                default: Pending
                enum:
                - Pending
                - Ready
                - Suspended
                - Expired
                - Failed
                type: string
              podName:
                nullable: true
                type: string
              podUid:
                description: The last pod that held the session's files.
                nullable: true
                type: string
              restoredFrom:
                description: "If it was made again from a backup: the UID that it had there."
                nullable: true
                type: string
              saved:
                description: The latest copy of the files.
                nullable: true
                properties:
                  archive:
                    description: Its name in the store. Empty if the files are on a volume claim.
                    type: string
                  at:
                    format: date-time
                    type: string
                  cause:
                    enum:
                    - Checkpoint
                    - Idle
                    - Request
                    - Eviction
                    type: string
                  leftOut:
                    description: What could not be read, and so is not in this copy.
                    nullable: true
                    type: string
                  podUid:
                    type: string
                  stoppedProcesses:
                    format: int32
                    type: integer
                required:
                - archive
                - at
                - cause
                - podUid
                - stoppedProcesses
                type: object
              suspending:
                description: Set from just before the sandbox is frozen to be saved.
                nullable: true
                type: boolean
              template:
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: SandboxSession
        type: object
        x-kubernetes-validations:
        - message: metadata.name must be at most 63 characters
          rule: size(self.metadata.name) <= 63
    selectableFields:
    - jsonPath: .spec.tenant
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
  name: sandboxtemplates.thimble.dev
spec:
  group: thimble.dev
  names:
    categories:
    - thimble
    kind: SandboxTemplate
    plural: sandboxtemplates
    shortNames:
    - sbxtemplate
    singular: sandboxtemplate
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.image
      name: Image
      type: string
    - jsonPath: .spec.policy
      name: Policy
      type: string
    - jsonPath: .status.warm
      name: Warm
      type: integer
    - jsonPath: .status.conditions[0].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: What a session gets, and the most that it may ask for.
        properties:
          spec:
            description: What a session gets, and the most that it may ask for.
            properties:
              egress:
                description: Granted to sessions that name no rules of their own.
                items:
                  description: An egress rule, with what only a template may say.
                  properties:
                    allowRanges:
                      description: Private or cluster ranges that the names of a `hosts` rule may resolve to.
                      items:
                        maxLength: 49
                        type: string
                        x-kubernetes-validations:
                        - message: must be a range such as 203.0.113.0/24, or 203.0.113.7/32 for one address
                          rule: isCIDR(self)
                      maxItems: 16
                      minItems: 1
                      type: array
                    cidrs:
                      description: |-
                        Address ranges, reached directly. A range that is wider than a private, link-local or cluster range leaves
                        that one out.
                      items:
                        maxLength: 49
                        type: string
                        x-kubernetes-validations:
                        - message: must be a range such as 203.0.113.0/24, or 203.0.113.7/32 for one address
                          rule: isCIDR(self)
                      maxItems: 64
                      minItems: 1
                      type: array
                    credential:
                      description: Added by the proxy to each HTTPS request that a `hosts` rule allows.
                      nullable: true
                      properties:
                        header:
                          maxLength: 64
                          nullable: true
                          pattern: ^[A-Za-z0-9-]+$
                          type: string
                        key:
                          description: "The Secret's key. Default: token."
                          maxLength: 253
                          nullable: true
                          type: string
                        scheme:
                          default: bearer
                          description: "`bearer` and `basic` set Authorization; `custom` sets `header` to the bare value."
                          enum:
                          - bearer
                          - basic
                          - custom
                          type: string
                        secret:
                          description: A Secret in this namespace. `{tenant}` in the name stands for the tenant's id.
                          maxLength: 253
                          nullable: true
                          type: string
                        slot:
                          description: A slot that the backend fills for each session, with `SetCredential`.
                          maxLength: 63
                          nullable: true
                          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
                          type: string
                        username:
                          maxLength: 256
                          nullable: true
                          type: string
                      type: object
                      x-kubernetes-validations:
                      - message: give exactly one of secret and slot
                        rule: has(self.secret) != has(self.slot)
                      - message: "header goes with scheme: custom"
                        rule: has(self.header) == (self.scheme == 'custom')
                      - message: "username goes with scheme: basic"
                        rule: has(self.username) == (self.scheme == 'basic')
                      - message: key goes with secret
                        rule: has(self.secret) || !has(self.key)
                    hosts:
                      description: Host names, exact or `*.suffix`, reached through the egress proxy.
                      items:
                        maxLength: 253
                        pattern: ^(\*\.)?([A-Za-z0-9_-]{1,63}\.)*[A-Za-z][A-Za-z0-9_-]{0,62}\.?$
                        type: string
                      maxItems: 256
                      minItems: 1
                      type: array
                    methods:
                      description: Allow only these HTTP methods. The proxy then ends TLS for these hosts.
                      items:
                        maxLength: 16
                        pattern: ^[A-Za-z]+$
                        type: string
                      maxItems: 16
                      minItems: 1
                      type: array
                    names:
                      description: The names that the sandbox may resolve for `cidrs` or `pods`.
                      items:
                        maxLength: 253
                        pattern: ^(\*\.)?([A-Za-z0-9_-]{1,63}\.)*[A-Za-z][A-Za-z0-9_-]{0,62}\.?$
                        type: string
                      maxItems: 64
                      minItems: 1
                      type: array
                    paths:
                      description: "Allow only these URL paths: `*` matches within a segment and `**` across them. The proxy then ends TLS."
                      items:
                        maxLength: 512
                        pattern: ^/[^?#]*$
                        type: string
                      maxItems: 64
                      minItems: 1
                      type: array
                    pods:
                      description: Pods of this cluster, reached directly.
                      nullable: true
                      properties:
                        labels:
                          additionalProperties:
                            type: string
                          description: "Omitted: every pod of the namespace."
                          maxProperties: 16
                          type: object
                        namespace:
                          maxLength: 63
                          pattern: ^[a-z0-9][a-z0-9.-]*$
                          type: string
                      required:
                      - namespace
                      type: object
                    ports:
                      description: |-
                        TCP ports. Omitted: 80 and 443 for `hosts`, and every port and protocol otherwise. A session's rule that omits
                        them gets those of the template's rule.
                      items:
                        format: int32
                        maximum: 65535.0
                        minimum: 1.0
                        type: integer
                      maxItems: 64
                      minItems: 1
                      type: array
                  type: object
                  x-kubernetes-validations:
                  - message: give exactly one of cidrs, pods and hosts
                    rule: "[has(self.cidrs), has(self.pods), has(self.hosts)].exists_one(given, given)"
                  - message: names go with cidrs or pods
                    rule: "!has(self.hosts) || !has(self.names)"
                  - message: methods and paths go with hosts
                    rule: has(self.hosts) || !has(self.methods) && !has(self.paths)
                maxItems: 64
                type: array
              egressOnRequest:
                description: What else a session may ask for.
                items:
                  description: An egress rule, with what only a template may say.
                  properties:
                    allowRanges:
                      description: Private or cluster ranges that the names of a `hosts` rule may resolve to.
                      items:
                        maxLength: 49
                        type: string
                        x-kubernetes-validations:
                        - message: must be a range such as 203.0.113.0/24, or 203.0.113.7/32 for one address
                          rule: isCIDR(self)
                      maxItems: 16
                      minItems: 1
                      type: array
                    cidrs:
                      description: |-
                        Address ranges, reached directly. A range that is wider than a private, link-local or cluster range leaves
                        that one out.
                      items:
                        maxLength: 49
                        type: string
                        x-kubernetes-validations:
                        - message: must be a range such as 203.0.113.0/24, or 203.0.113.7/32 for one address
                          rule: isCIDR(self)
                      maxItems: 64
                      minItems: 1
                      type: array
                    credential:
                      description: Added by the proxy to each HTTPS request that a `hosts` rule allows.
                      nullable: true
                      properties:
                        header:
                          maxLength: 64
                          nullable: true
                          pattern: ^[A-Za-z0-9-]+$
                          type: string
                        key:
                          description: "The Secret's key. Default: token."
                          maxLength: 253
                          nullable: true
                          type: string
                        scheme:
                          default: bearer
                          description: "`bearer` and `basic` set Authorization; `custom` sets `header` to the bare value."
                          enum:
                          - bearer
                          - basic
                          - custom
                          type: string
                        secret:
                          description: A Secret in this namespace. `{tenant}` in the name stands for the tenant's id.
                          maxLength: 253
                          nullable: true
                          type: string
                        slot:
                          description: A slot that the backend fills for each session, with `SetCredential`.
                          maxLength: 63
                          nullable: true
                          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
                          type: string
                        username:
                          maxLength: 256
                          nullable: true
                          type: string
                      type: object
                      x-kubernetes-validations:
                      - message: give exactly one of secret and slot
                        rule: has(self.secret) != has(self.slot)
                      - message: "header goes with scheme: custom"
                        rule: has(self.header) == (self.scheme == 'custom')
                      - message: "username goes with scheme: basic"
                        rule: has(self.username) == (self.scheme == 'basic')
                      - message: key goes with secret
                        rule: has(self.secret) || !has(self.key)
                    hosts:
                      description: Host names, exact or `*.suffix`, reached through the egress proxy.
                      items:
                        maxLength: 253
                        pattern: ^(\*\.)?([A-Za-z0-9_-]{1,63}\.)*[A-Za-z][A-Za-z0-9_-]{0,62}\.?$
                        type: string
                      maxItems: 256
                      minItems: 1
                      type: array
                    methods:
                      description: Allow only these HTTP methods. The proxy then ends TLS for these hosts.
                      items:
                        maxLength: 16
                        pattern: ^[A-Za-z]+$
                        type: string
                      maxItems: 16
                      minItems: 1
                      type: array
                    names:
                      description: The names that the sandbox may resolve for `cidrs` or `pods`.
                      items:
                        maxLength: 253
                        pattern: ^(\*\.)?([A-Za-z0-9_-]{1,63}\.)*[A-Za-z][A-Za-z0-9_-]{0,62}\.?$
                        type: string
                      maxItems: 64
                      minItems: 1
                      type: array
                    paths:
                      description: "Allow only these URL paths: `*` matches within a segment and `**` across them. The proxy then ends TLS."
                      items:
                        maxLength: 512
                        pattern: ^/[^?#]*$
                        type: string
                      maxItems: 64
                      minItems: 1
                      type: array
                    pods:
                      description: Pods of this cluster, reached directly.
                      nullable: true
                      properties:
                        labels:
                          additionalProperties:
                            type: string
                          description: "Omitted: every pod of the namespace."
                          maxProperties: 16
                          type: object
                        namespace:
                          maxLength: 63
                          pattern: ^[a-z0-9][a-z0-9.-]*$
                          type: string
                      required:
                      - namespace
                      type: object
                    ports:
                      description: |-
                        TCP ports. Omitted: 80 and 443 for `hosts`, and every port and protocol otherwise. A session's rule that omits
                        them gets those of the template's rule.
                      items:
                        format: int32
                        maximum: 65535.0
                        minimum: 1.0
                        type: integer
                      maxItems: 64
                      minItems: 1
                      type: array
                  type: object
                  x-kubernetes-validations:
                  - message: give exactly one of cidrs, pods and hosts
                    rule: "[has(self.cidrs), has(self.pods), has(self.hosts)].exists_one(given, given)"
                  - message: names go with cidrs or pods
                    rule: "!has(self.hosts) || !has(self.names)"
                  - message: methods and paths go with hosts
                    rule: has(self.hosts) || !has(self.methods) && !has(self.paths)
                maxItems: 64
                type: array
              env:
                additionalProperties:
                  maxLength: 32768
                  type: string
                description: Variables for every command. The policy does not judge these.
                maxProperties: 256
                type: object
                x-kubernetes-validations:
                - message: a name must be letters, digits or '_', not beginning with a digit
                  rule: self.all(name, name.matches('^[A-Za-z_]\\w*$'))
              idleTimeout:
                description: "Default: 15m."
                maxLength: 32
                nullable: true
                pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                type: string
              image:
                description: Any Linux image. Its entrypoint and user are not used.
                maxLength: 512
                minLength: 1
                type: string
              maxResources:
                description: "The most that a session may ask for. Default: `resources`."
                properties:
                  cpu:
                    description: Cores, such as `500m` or `2`.
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  disk:
                    description: For /workspace, /tmp and the home directory together.
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  memory:
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  processes:
                    description: Processes and threads.
                    format: int32
                    maximum: 1000000.0
                    minimum: 1.0
                    type: integer
                type: object
              maxTtl:
                description: "Default: 30d, or `ttl` if that is longer."
                maxLength: 32
                nullable: true
                pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                type: string
              podTemplate:
                description: >-
                  Scheduling, pull secrets, read-only data, sidecars and devices. Anything else
                  is refused.
                properties:
                  metadata:
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        type: object
                    type: object
                  spec:
                    description: >-
                      Part of a pod's spec. The container named `sandbox` is the one that runs
                      commands; others are sidecars.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              policy:
                default: coding
                description: A CommandPolicy in this namespace.
                type: string
              requests:
                description: "What the scheduler reserves. Default: 1/100 of the CPU and disk limits, and 1/32 of the memory limit."
                properties:
                  cpu:
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  disk:
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  memory:
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                type: object
              resources:
                description: "Limits. Default: 1 CPU, 2Gi of memory, 10Gi of disk and 1024 processes."
                properties:
                  cpu:
                    description: Cores, such as `500m` or `2`.
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  disk:
                    description: For /workspace, /tmp and the home directory together.
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  memory:
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  processes:
                    description: Processes and threads.
                    format: int32
                    maximum: 1000000.0
                    minimum: 1.0
                    type: integer
                type: object
              root:
                description: |-
                  Run commands as root, on a writable root file system. Needs `hostUsers: false` in the `podTemplate`, or a
                  runtime class that the chart lists as sandboxed.
                type: boolean
              runtimeClassName:
                maxLength: 63
                nullable: true
                pattern: ^[a-z0-9][a-z0-9.-]*$
                type: string
              ttl:
                description: "Default: 24h, or `maxTtl` if that is shorter."
                maxLength: 32
                nullable: true
                pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                type: string
              warm:
                default: 2
                description: How many pods to keep ready. A template with a volume claim keeps none.
                format: int32
                maximum: 1000.0
                minimum: 0.0
                type: integer
              workspace:
                properties:
                  checkpointInterval:
                    description: "How often changed files are checkpointed while no call ends, as during a long command. Default: 5m."
                    maxLength: 32
                    nullable: true
                    pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                    type: string
                  history:
                    description: "Checkpoint after each call that changes files, and keep earlier checkpoints to undo to. Default: true."
                    nullable: true
                    type: boolean
                  volumeClaim:
                    description: |-
                      Keep /workspace and the home directory on a volume, which outlives a pod but not its session. A session
                      that has started keeps its files where they are.
                    nullable: true
                    properties:
                      size:
                        description: "Default: the session's disk limit."
                        maxLength: 24
                        minimum: 0.0
                        nullable: true
                        pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                        x-kubernetes-int-or-string: true
                      storageClassName:
                        nullable: true
                        type: string
                    type: object
                type: object
            required:
            - image
            type: object
          status:
            nullable: true
            properties:
              conditions:
                default: []
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              warm:
                description: How many pods are ready to be claimed.
                format: int32
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: SandboxTemplate
        type: object
        x-kubernetes-validations:
        - message: metadata.name must be at most 63 characters
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
  name: sandboxtenants.thimble.dev
spec:
  group: thimble.dev
  names:
    categories:
    - thimble
    kind: SandboxTenant
    plural: sandboxtenants
    shortNames:
    - sbxtenant
    singular: sandboxtenant
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.namespace
      name: Namespace
      type: string
    - jsonPath: .status.sessions
      name: Sessions
      type: integer
    - jsonPath: .status.conditions[0].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Who may act for a tenant, and how much it may use.
        properties:
          spec:
            description: Who may act for a tenant, and how much it may use.
            properties:
              access:
                items:
                  description: Gives a role to one of `serviceAccount`, `oidc` and `apiKey`.
                  properties:
                    apiKey:
                      nullable: true
                      properties:
                        name:
                          description: How the audit trail names its holder.
                          maxLength: 63
                          minLength: 1
                          type: string
                        sha256:
                          description: Of the key, in hexadecimal. `thimble key` makes both.
                          pattern: ^[0-9A-Fa-f]{64}$
                          type: string
                      required:
                      - name
                      - sha256
                      type: object
                    oidc:
                      description: Every condition that is given must hold.
                      nullable: true
                      properties:
                        group:
                          nullable: true
                          type: string
                        issuer:
                          description: The name of an issuer in the chart's values.
                          type: string
                        subject:
                          nullable: true
                          type: string
                        tenantClaim:
                          description: >-
                            The claim that holds the tenant's id, or a list with it. Dots lead into nested
                            claims.
                          nullable: true
                          type: string
                      required:
                      - issuer
                      type: object
                      x-kubernetes-validations:
                      - message: >-
                          give tenantClaim, group or subject, or every user of the issuer would have the
                          role
                        rule: has(self.tenantClaim) || has(self.group) || has(self.subject)
                    role:
                      description: "`agent` uses sandboxes, `approver` decides approvals, `auditor` reads the audit trail, and `admin` purges."
                      enum:
                      - agent
                      - approver
                      - auditor
                      - admin
                      type: string
                    serviceAccount:
                      description: Presents a token for the audience `thimble`.
                      nullable: true
                      properties:
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - name
                      - namespace
                      type: object
                  required:
                  - role
                  type: object
                  x-kubernetes-validations:
                  - message: give exactly one of serviceAccount, oidc and apiKey
                    rule: "[has(self.serviceAccount), has(self.oidc), has(self.apiKey)].exists_one(given, given)"
                maxItems: 256
                type: array
              ids:
                description: "Default: the object's name. `customer-*` serves many. An exact id beats the longest pattern; a tie is an error."
                items:
                  maxLength: 63
                  minLength: 1
                  pattern: ^([A-Za-z0-9][A-Za-z0-9._-]*)?\*?$
                  type: string
                maxItems: 256
                type: array
              limits:
                description: For each id, on each gateway replica.
                properties:
                  concurrency:
                    description: "Calls under way in sandboxes at once. Default: 512."
                    format: int32
                    minimum: 1.0
                    type: integer
                  rate:
                    description: "Default: 120000 calls per minute."
                    nullable: true
                    properties:
                      calls:
                        description: The most calls in one period.
                        format: int64
                        maximum: 4294967295.0
                        minimum: 1.0
                        type: integer
                      per:
                        description: The period.
                        maxLength: 32
                        pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                        type: string
                    required:
                    - calls
                    - per
                    type: object
                type: object
              namespace:
                description: "Where its sessions live. Default: the first of the chart's sandbox namespaces."
                maxLength: 63
                nullable: true
                pattern: ^[a-z0-9][a-z0-9.-]*$
                type: string
              quota:
                description: "For each id. Omitted: 20 sessions, 100000 threads and 100Gi of storage, with no other limit."
                properties:
                  cpu:
                    description: >-
                      The sum of the limits of the sessions that have a pod, as are `memory` and
                      `disk`.
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  disk:
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  memory:
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  sessions:
                    description: Sessions that have a pod.
                    format: int32
                    minimum: 0.0
                    type: integer
                  storage:
                    description: >-
                      The stored bytes of snapshots and checkpoints, of which older checkpoints give
                      way. Volume claims are held to it too, apart from those.
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  threads:
                    description: Sessions that have started and not ended, the suspended ones too.
                    format: int32
                    minimum: 0.0
                    type: integer
                type: object
              templates:
                default:
                - default
                description: The templates that it may use. The first is the default.
                items:
                  type: string
                maxItems: 256
                minItems: 1
                type: array
              totalQuota:
                description: "For all of its ids together. Omitted: no limit."
                properties:
                  cpu:
                    description: >-
                      The sum of the limits of the sessions that have a pod, as are `memory` and
                      `disk`.
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  disk:
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  memory:
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  sessions:
                    description: Sessions that have a pod.
                    format: int32
                    minimum: 0.0
                    type: integer
                  storage:
                    description: >-
                      The stored bytes of snapshots and checkpoints, of which older checkpoints give
                      way. Volume claims are held to it too, apart from those.
                    maxLength: 24
                    minimum: 0.0
                    nullable: true
                    pattern: ^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$
                    x-kubernetes-int-or-string: true
                  threads:
                    description: Sessions that have started and not ended, the suspended ones too.
                    format: int32
                    minimum: 0.0
                    type: integer
                type: object
            type: object
          status:
            nullable: true
            properties:
              conditions:
                default: []
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              sessions:
                description: Sessions that have a pod, over all of its ids.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: SandboxTenant
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
  name: commandpolicies.thimble.dev
spec:
  group: thimble.dev
  names:
    categories:
    - thimble
    kind: CommandPolicy
    plural: commandpolicies
    shortNames:
    - cmdpol
    singular: commandpolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[0].message
      name: Error
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: What an agent may ask for.
        properties:
          spec:
            description: What an agent may ask for.
            properties:
              default:
                description: "The verdict for a command that no rule matches, or that cannot be decided from its text. Default: `deny`."
                enum:
                - allow
                - ask
                - deny
                type: string
              examples:
                description: >-
                  Commands and the verdicts that they must get. If one gets another, the policy
                  is invalid.
                properties:
                  allow:
                    description: Commands that the policy allows, when run in /workspace.
                    items:
                      maxLength: 4096
                      type: string
                    maxItems: 1024
                    type: array
                  ask:
                    description: Commands that need approval.
                    items:
                      maxLength: 4096
                      type: string
                    maxItems: 1024
                    type: array
                  deny:
                    description: Commands that the policy denies.
                    items:
                      maxLength: 4096
                      type: string
                    maxItems: 1024
                    type: array
                type: object
              extends:
                description: "A preset to build on: `coding`, `readonly` or `open`. Lists here add to its lists; other fields replace its own."
                maxLength: 63
                nullable: true
                type: string
              files:
                description: |-
                  Rules for the file API and for redirections. What none matches is denied. When omitted, everything is allowed
                  under /workspace, /tmp and the home directory.
                items:
                  description: A verdict for operations on paths. The strictest rule that matches wins.
                  properties:
                    name:
                      description: "Shown in decisions. Default: `files`."
                      maxLength: 63
                      minLength: 1
                      nullable: true
                      type: string
                    operations:
                      description: Any of `read`, `write` and `delete`.
                      items:
                        enum:
                        - read
                        - write
                        - delete
                        type: string
                      maxItems: 3
                      minItems: 1
                      type: array
                    paths:
                      description: >-
                        Paths that start with `/`, `~/` or `**/`. `*` matches within a name; `**`
                        matches any number of names, or none.
                      items:
                        maxLength: 1024
                        type: string
                      maxItems: 256
                      minItems: 1
                      type: array
                    reason:
                      description: Shown to the agent and to approvers.
                      maxLength: 1024
                      nullable: true
                      type: string
                    verdict:
                      description: What happens to an operation that matches.
                      enum:
                      - allow
                      - ask
                      - deny
                      type: string
                  required:
                  - operations
                  - paths
                  - verdict
                  type: object
                maxItems: 256
                nullable: true
                type: array
              limits:
                description: Limits on each command.
                properties:
                  approvalTimeout:
                    description: "How long an approval waits for a decision. Default: 1d."
                    maxLength: 32
                    nullable: true
                    pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                    type: string
                  breaker:
                    description: Pauses a session or sub-agent after a burst of trouble.
                    nullable: true
                    properties:
                      cooldown:
                        description: "How long the pause lasts, unless an approver ends it. Default: 2m."
                        maxLength: 32
                        nullable: true
                        pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                        type: string
                      denials:
                        description: "Default: 100."
                        format: int32
                        maximum: 10000.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      failures:
                        description: "Commands that exit with a code other than 0. Default: any number."
                        format: int32
                        maximum: 10000.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      timeouts:
                        description: "Default: 20."
                        format: int32
                        maximum: 10000.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      within:
                        description: "The period in which they are counted. Default: 10m."
                        maxLength: 32
                        nullable: true
                        pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                        type: string
                    type: object
                  budget:
                    description: What a session may use in its whole life, its sub-agents included.
                    nullable: true
                    properties:
                      bytesWritten:
                        description: "Bytes sent through the file API. Default: 1 TiB."
                        format: int64
                        minimum: 0.0
                        nullable: true
                        type: integer
                      commands:
                        description: "Commands and tool calls. Default: 100000."
                        format: int64
                        minimum: 0.0
                        nullable: true
                        type: integer
                      runTime:
                        description: "The sum of their durations. Default: 30d."
                        maxLength: 32
                        nullable: true
                        pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                        type: string
                    type: object
                  concurrency:
                    description: "How many of them may be under way at once. Default: 64."
                    format: int32
                    maximum: 256.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  maxTimeout:
                    description: "The longest timeout that a request may name. Default: 1h, or `timeout` if that is longer."
                    maxLength: 32
                    nullable: true
                    pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                    type: string
                  outputBytes:
                    description: "How many bytes of stdout, and of stderr, a result carries. Default: 1048576."
                    format: int64
                    maximum: 1572864.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  rate:
                    description: "Commands, tool calls and file operations of a session, on each gateway replica. Default: 20000 per minute."
                    nullable: true
                    properties:
                      calls:
                        description: The most calls in one period.
                        format: int64
                        maximum: 4294967295.0
                        minimum: 1.0
                        type: integer
                      per:
                        description: The period.
                        maxLength: 32
                        pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                        type: string
                    required:
                    - calls
                    - per
                    type: object
                  timeout:
                    description: "How long a command may run when its request names no timeout. Default: 10m."
                    maxLength: 32
                    nullable: true
                    pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                    type: string
                type: object
              overrides:
                additionalProperties:
                  enum:
                  - allow
                  - ask
                  - deny
                  type: string
                description: New verdicts for the preset's rules, by name.
                maxProperties: 128
                type: object
              permit:
                description: Ways around the rules, each closed unless opened here.
                properties:
                  ports:
                    description: "Ports in the sandbox that may be reached through the gateway: numbers, or ranges such as \"3000-3999\"."
                    items:
                      maxLength: 11
                      maximum: 65535.0
                      minimum: 1.0
                      pattern: ^[1-9][0-9]{0,4}(-[1-9][0-9]{0,4})?$
                      x-kubernetes-int-or-string: true
                    maxItems: 128
                    type: array
                  streamedStdin:
                    description: "The verdict for sending input to a command after it has started. Default: `deny`."
                    enum:
                    - allow
                    - ask
                    - deny
                    type: string
                  terminal:
                    description: "The verdict for running a command in a terminal. Default: `deny`."
                    enum:
                    - allow
                    - ask
                    - deny
                    type: string
                  variables:
                    description: >-
                      Variables that may be set although they can change which code runs. `*` matches
                      any part of a name.
                    items:
                      maxLength: 128
                      type: string
                    maxItems: 256
                    type: array
                type: object
              requireConfinement:
                description: >-
                  Refuse to run commands where the kernel cannot hold every program to the write
                  rules.
                type: boolean
              rules:
                description: "Rules for commands. Order means nothing: the strictest rule that matches wins."
                items:
                  description: >-
                    A verdict for the commands that match. Allow rules match narrowly; ask and deny
                    rules match widely.
                  properties:
                    alternative:
                      description: What the agent could do instead.
                      maxLength: 1024
                      nullable: true
                      type: string
                    examples:
                      description: >-
                        Commands that the rule must and must not match. If one fails, the policy is
                        invalid.
                      properties:
                        match:
                          description: Commands that the rule matches, when run in /workspace.
                          items:
                            maxLength: 4096
                            type: string
                          maxItems: 128
                          type: array
                        noMatch:
                          description: Commands that the rule does not match.
                          items:
                            maxLength: 4096
                            type: string
                          maxItems: 128
                          type: array
                      type: object
                    exceptFlags:
                      description: The rule does not match a command with one of these flags.
                      items:
                        maxLength: 128
                        type: string
                      maxItems: 128
                      type: array
                    flags:
                      description: The rule matches only a command with one of these flags.
                      items:
                        maxLength: 128
                        type: string
                      maxItems: 128
                      type: array
                    inlineCode:
                      description: |-
                        An allow rule also matches code given inline or on stdin to an interpreter. An ask or deny rule matches only
                        that.
                      type: boolean
                    leadingOptions:
                      description: |-
                        Options that an allow rule accepts between the program and the rest of a pattern, such as `--no-pager` or `-C
                        *`.
                      items:
                        maxLength: 128
                        type: string
                      maxItems: 128
                      type: array
                    match:
                      description: |-
                        Patterns of words. `*` matches within one word, but never a leading `-`. A last word `...` matches any more
                        words.
                      items:
                        maxLength: 1024
                        type: string
                      maxItems: 1024
                      minItems: 1
                      type: array
                    name:
                      description: Unique in the policy. Shown in decisions and audit records.
                      maxLength: 63
                      minLength: 1
                      type: string
                    reason:
                      description: Shown to the agent and to approvers.
                      maxLength: 1024
                      nullable: true
                      type: string
                    verdict:
                      description: What happens to a command that matches.
                      enum:
                      - allow
                      - ask
                      - deny
                      type: string
                    within:
                      description: >-
                        Directories. An allow rule matches only if every path argument lies in one; an
                        ask or deny rule, if any does.
                      items:
                        maxLength: 1024
                        type: string
                      maxItems: 64
                      type: array
                  required:
                  - match
                  - name
                  - verdict
                  type: object
                maxItems: 4096
                type: array
              shell:
                description: |-
                  `forbid` (the default) accepts one plain command. `analyze` accepts bash syntax and judges all that it could
                  run.
                enum:
                - forbid
                - analyze
                type: string
              tools:
                description: Named commands with checked parameters.
                items:
                  description: A command that an agent calls by name.
                  properties:
                    argv:
                      description: >-
                        The program and its arguments. `{name}` stands for a parameter, which every
                        call must then give.
                      items:
                        maxLength: 4096
                        type: string
                      maxItems: 256
                      minItems: 1
                      type: array
                    concurrency:
                      description: How many of a session's calls of the tool may run at once.
                      format: int32
                      maximum: 256.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                    description:
                      description: Tells the model what the tool does.
                      maxLength: 4096
                      type: string
                    name:
                      description: Unique in the policy.
                      maxLength: 63
                      minLength: 1
                      type: string
                    parameters:
                      description: |-
                        A JSON Schema for an object of strings, numbers and booleans. `format: workspace-path` keeps a path in
                        /workspace.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    rate:
                      description: How often a session may call the tool.
                      nullable: true
                      properties:
                        calls:
                          description: The most calls in one period.
                          format: int64
                          maximum: 4294967295.0
                          minimum: 1.0
                          type: integer
                        per:
                          description: The period.
                          maxLength: 32
                          pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                          type: string
                      required:
                      - calls
                      - per
                      type: object
                    timeout:
                      description: "How long a call may run. Default: the policy's timeout."
                      maxLength: 32
                      nullable: true
                      pattern: ^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$
                      type: string
                    verdict:
                      description: "What happens to a call. Default: the policy's `default`."
                      enum:
                      - allow
                      - ask
                      - deny
                      type: string
                  required:
                  - argv
                  - name
                  type: object
                maxItems: 256
                type: array
            type: object
          status:
            nullable: true
            properties:
              conditions:
                default: []
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              version:
                description: A hash of the policy's meaning. Results and audit records carry it.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: CommandPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
  name: sandboxapprovals.thimble.dev
spec:
  group: thimble.dev
  names:
    categories:
    - thimble
    kind: SandboxApproval
    plural: sandboxapprovals
    shortNames:
    - sbxapproval
    singular: sandboxapproval
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.tenant
      name: Tenant
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .spec.ruleNames
      name: Rules
      type: string
    - jsonPath: .spec.summary
      name: Request
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A request that the policy wants a person to decide. Decide it with `thimble
          approvals`.
        properties:
          spec:
            description: A request that the policy wants a person to decide. The gateway writes it.
            properties:
              agent:
                type: string
              alternative:
                type: string
              askingRules:
                description: >-
                  The rules that an approval for the session would cover. Empty if it cannot be
                  given.
                items:
                  type: string
                type: array
              caller:
                type: string
              command:
                description: >-
                  The whole command, or a description of the operation, without the secrets that
                  can be recognized.
                type: string
              cwd:
                type: string
              env:
                additionalProperties:
                  type: string
                description: >-
                  Only variables that choose which code runs, such as `PATH`, have their values
                  here.
                type: object
              expiresAt:
                format: date-time
                type: string
              files:
                items:
                  type: string
                type: array
              fingerprint:
                description: A hash of the exact request.
                type: string
              hiddenDenials:
                description: Deny rules that an undecidable command might be hiding.
                items:
                  type: string
                type: array
              holder:
                description: Stands for the caller's credential, which cannot approve this.
                type: string
              hosts:
                items:
                  type: string
                type: array
              intent:
                type: string
              kind:
                description: command, tool, file or port.
                type: string
              policy:
                type: string
              reason:
                type: string
              rule:
                type: string
              ruleNames:
                description: Their names, on one line.
                type: string
              rules:
                description: Every rule that asked. `policy`, `rule` and `reason` repeat the first.
                items:
                  properties:
                    policy:
                      type: string
                    reason:
                      type: string
                    rule:
                      description: >-
                        Empty where the policy's default asks, or the request cannot be decided from
                        its text.
                      type: string
                  required:
                  - policy
                  - reason
                  - rule
                  type: object
                type: array
              sealed:
                description: The request as it is, encrypted for the gateway, which shows it to approvers.
                type: string
              sessionUid:
                type: string
              stdin:
                description: Only its size, unless it is code that the command runs.
                type: string
              summary:
                description: Its start, made safe for a terminal.
                type: string
              tenant:
                type: string
              thread:
                type: string
            required:
            - caller
            - command
            - cwd
            - expiresAt
            - fingerprint
            - holder
            - kind
            - policy
            - reason
            - rule
            - sessionUid
            - summary
            - tenant
            - thread
            type: object
            x-kubernetes-validations:
            - message: the request is immutable
              rule: self == oldSelf
          status:
            nullable: true
            properties:
              announced:
                description: The webhook has been told, and has answered with 2xx or 410.
                type: boolean
              decidedAt:
                format: date-time
                type: string
              decidedBy:
                type: string
              deliveredAt:
                description: When the agent used the approval, or learned of the rejection.
                format: date-time
                type: string
              editedCommand:
                type: string
              forSession:
                description: Rules are approved for the rest of the session, unless the state is Rejected.
                type: boolean
              grantedRules:
                description: "Which of `spec.askingRules` those are. Omitted: all."
                items:
                  type: string
                type: array
              message:
                type: string
              onBehalfOf:
                type: string
              revokedAt:
                format: date-time
                type: string
              revokedBy:
                type: string
              sealedEdit:
                description: The edit as it is, encrypted for the gateway, if `editedCommand` hides a secret.
                type: string
              state:
                default: Pending
                enum:
                - Pending
                - Approved
                - Rejected
                - Used
                - Expired
                type: string
              usedBy:
                description: >-
                  Identifies the call that used it, so that a retry of that call is not taken for
                  a replay.
                type: string
            type: object
        required:
        - spec
        title: SandboxApproval
        type: object
    served: true
    storage: true
    subresources:
      status: {}
