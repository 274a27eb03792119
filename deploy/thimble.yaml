# Rendered from the chart by `make generate`. Apply crds/ first, and set the image.
apiVersion: v1
kind: Namespace
metadata:
  name: thimble-system
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
# Source: thimble/templates/sandbox-namespaces.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: thimble-sandboxes
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
    pod-security.kubernetes.io/enforce: restricted
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
---
# Source: thimble/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: thimble-operator
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: thimble
      app.kubernetes.io/component: operator
  policyTypes: [Ingress]
  ingress:
---
# Source: thimble/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: thimble-gateway
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: thimble
      app.kubernetes.io/component: gateway
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app.kubernetes.io/name: thimble}}}]
      ports: [{port: 8444}]
    - from:
        - {"namespaceSelector":{"matchExpressions":[{"key":"kubernetes.io/metadata.name","operator":"NotIn","values":["thimble-sandboxes"]}]}}
      ports: [{port: 8443}]
---
# Source: thimble/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: thimble-egress
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: thimble
      app.kubernetes.io/component: egress
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app.kubernetes.io/name: thimble}}}]
      ports: [{port: 8444}]
    - from:
        - namespaceSelector: {matchExpressions: [{"key":"kubernetes.io/metadata.name","operator":"In","values":["thimble-sandboxes"]}]}
          podSelector: {matchLabels: {thimble.dev/sandbox: "true"}}
      ports: [{port: 5353, protocol: UDP}, {port: 5353}, {port: 8080}, {port: 8443}, {port: 3128}]
    # The canary of the isolation check. It is open to all, so only a sandbox's own policy can keep it out of reach.
    - ports: [{port: 8099}]

---
# Source: thimble/templates/sandbox-namespaces.yaml
apiVersion: v1
kind: ResourceQuota
metadata:
  name: thimble
  namespace: thimble-sandboxes
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  hard: {"persistentvolumeclaims":"2000","pods":"2000"}
---
# Source: thimble/templates/egress.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: thimble-egress
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {"matchLabels":{"app.kubernetes.io/component":"egress","app.kubernetes.io/name":"thimble"}}
---
# Source: thimble/templates/operator.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: thimble-operator
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {"matchLabels":{"app.kubernetes.io/component":"operator","app.kubernetes.io/name":"thimble"}}

---
# Source: thimble/templates/defaults.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: thimble-demo
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
automountServiceAccountToken: false
---
# Source: thimble/templates/defaults.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: thimble-demo-approver
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
automountServiceAccountToken: false

---
# Source: thimble/templates/egress.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: thimble-egress
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
---
# Source: thimble/templates/gateway.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: thimble-gateway
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
---
# Source: thimble/templates/operator.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: thimble-operator
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
---
# Source: thimble/templates/gateway.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: thimble-data
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}

---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-egress
rules:
  - {"apiGroups":["thimble.dev"],"resources":["sandboxtenants"],"verbs":["list","watch"]}
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-gateway
rules:
  - {"apiGroups":["thimble.dev"],"resources":["sandboxtenants"],"verbs":["list","watch"]}
  - {"apiGroups":["authentication.k8s.io"],"resources":["tokenreviews"],"verbs":["create"]}
  - {"nonResourceURLs":["/openid/v1/jwks"],"verbs":["get"]}
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-operator
rules:
  - {"apiGroups":["thimble.dev"],"resources":["sandboxtenants"],"verbs":["get","list","watch"]}
  - {"apiGroups":["thimble.dev"],"resources":["sandboxtenants/status"],"verbs":["patch"]}
  - {"apiGroups":[""],"resources":["nodes"],"verbs":["list","watch"]}
  - {"apiGroups":["apiextensions.k8s.io"],"resourceNames":["commandpolicies.thimble.dev","sandboxapprovals.thimble.dev","sandboxsessions.thimble.dev","sandboxtemplates.thimble.dev","sandboxtenants.thimble.dev"],"resources":["customresourcedefinitions"],"verbs":["create","patch"]}
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-egress
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: thimble-egress}
subjects: [{kind: ServiceAccount, name: thimble-egress, namespace: thimble-system}]
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-gateway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: thimble-gateway}
subjects: [{kind: ServiceAccount, name: thimble-gateway, namespace: thimble-system}]
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: thimble-operator}
subjects: [{kind: ServiceAccount, name: thimble-operator, namespace: thimble-system}]
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-egress
  namespace: thimble-system
rules:
  - {"apiGroups":[""],"resourceNames":["thimble-egress-identity"],"resources":["secrets"],"verbs":["list","watch"]}
  - {"apiGroups":[""],"resourceNames":["thimble-egress"],"resources":["services"],"verbs":["get"]}
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-egress
  namespace: thimble-sandboxes
rules:
  - {"apiGroups":["thimble.dev"],"resources":["sandboxsessions","sandboxtemplates"],"verbs":["list","watch"]}
  - {"apiGroups":[""],"resources":["pods","secrets"],"verbs":["list","watch"]}
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-gateway
  namespace: thimble-system
rules:
  - {"apiGroups":[""],"resourceNames":["thimble-keys","thimble-gateway-identity","thimble-gateway-tls"],"resources":["secrets"],"verbs":["list","watch"]}
  - {"apiGroups":[""],"resourceNames":["thimble-egress"],"resources":["services"],"verbs":["get"]}
  - {"apiGroups":["discovery.k8s.io"],"resources":["endpointslices"],"verbs":["list","watch"]}
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-gateway
  namespace: thimble-sandboxes
rules:
  - {"apiGroups":["thimble.dev"],"resources":["sandboxtemplates","commandpolicies"],"verbs":["list","watch"]}
  - {"apiGroups":["thimble.dev"],"resources":["sandboxsessions"],"verbs":["get","list","watch","create","patch","delete"]}
  - {"apiGroups":["thimble.dev"],"resources":["sandboxapprovals"],"verbs":["get","list","watch","create"]}
  - {"apiGroups":["thimble.dev"],"resources":["sandboxsessions/status","sandboxapprovals/status"],"verbs":["patch"]}
  - {"apiGroups":[""],"resources":["pods"],"verbs":["list","watch"]}
  - {"apiGroups":[""],"resources":["secrets"],"verbs":["create","patch","delete"]}
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-operator
  namespace: thimble-system
rules:
  - {"apiGroups":[""],"resources":["secrets"],"verbs":["create"]}
  - {"apiGroups":[""],"resourceNames":["thimble-authorities","thimble-keys","thimble-gateway-tls","thimble-operator-identity","thimble-gateway-identity","thimble-egress-identity"],"resources":["secrets"],"verbs":["get","list","watch","update"]}
  - {"apiGroups":[""],"resourceNames":["thimble-ca"],"resources":["configmaps"],"verbs":["get","create","patch"]}
  - {"apiGroups":[""],"resourceNames":["thimble-egress"],"resources":["services"],"verbs":["get"]}
  - {"apiGroups":["discovery.k8s.io"],"resources":["endpointslices"],"verbs":["list","watch"]}
  - {"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":["get","create","update"]}
  - {"apiGroups":["apps"],"resourceNames":["thimble-operator"],"resources":["deployments/scale"],"verbs":["patch"]}
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-operator
  namespace: thimble-sandboxes
rules:
  - {"apiGroups":["thimble.dev"],"resources":["sandboxtemplates","commandpolicies"],"verbs":["get","list","watch"]}
  - {"apiGroups":["thimble.dev"],"resources":["sandboxsessions"],"verbs":["get","list","watch","patch","delete"]}
  - {"apiGroups":["thimble.dev"],"resources":["sandboxapprovals"],"verbs":["get","list","watch","delete"]}
  - {"apiGroups":["thimble.dev"],"resources":["sandboxsessions/status","sandboxtemplates/status","commandpolicies/status","sandboxapprovals/status"],"verbs":["patch"]}
  - {"apiGroups":[""],"resources":["pods"],"verbs":["get","list","watch","create","patch","delete"]}
  - {"apiGroups":["networking.k8s.io"],"resources":["networkpolicies"],"verbs":["get","list","watch","create","patch","delete"]}
  - {"apiGroups":[""],"resources":["persistentvolumeclaims"],"verbs":["get","create","delete"]}
  - {"apiGroups":[""],"resources":["secrets"],"verbs":["delete"]}
  - {"apiGroups":[""],"resourceNames":["thimble-trust"],"resources":["configmaps"],"verbs":["get","create","patch"]}
  - {"apiGroups":["events.k8s.io"],"resources":["events"],"verbs":["create","patch"]}
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-egress
  namespace: thimble-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: thimble-egress}
subjects: [{kind: ServiceAccount, name: thimble-egress, namespace: thimble-system}]
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-egress
  namespace: thimble-sandboxes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: thimble-egress}
subjects: [{kind: ServiceAccount, name: thimble-egress, namespace: thimble-system}]
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-gateway
  namespace: thimble-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: thimble-gateway}
subjects: [{kind: ServiceAccount, name: thimble-gateway, namespace: thimble-system}]
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-gateway
  namespace: thimble-sandboxes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: thimble-gateway}
subjects: [{kind: ServiceAccount, name: thimble-gateway, namespace: thimble-system}]
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-operator
  namespace: thimble-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: thimble-operator}
subjects: [{kind: ServiceAccount, name: thimble-operator, namespace: thimble-system}]
---
# Source: thimble/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/name: thimble
    app.kubernetes.io/version: 0.1.0
  name: thimble-operator
  namespace: thimble-sandboxes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: thimble-operator}
subjects: [{kind: ServiceAccount, name: thimble-operator, namespace: thimble-system}]

---
# Source: thimble/templates/egress.yaml
apiVersion: v1
kind: Service
metadata:
  name: thimble-egress
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/component: egress
  ports:
    - {name: dns, port: 53, targetPort: 5353, protocol: UDP}
    - {name: dns-tcp, port: 53, targetPort: 5353}
    - {name: http, port: 80, targetPort: 8080}
    - {name: tls, port: 443, targetPort: 8443}
    - {name: proxy, port: 3128}

---
# Source: thimble/templates/gateway.yaml
apiVersion: v1
kind: Service
metadata:
  name: thimble-gateway
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/component: gateway
  ports:
    - name: api
      port: 443
      targetPort: api
      appProtocol: https
---
# Source: thimble/templates/gateway.yaml
apiVersion: v1
kind: Service
metadata:
  name: thimble-gateway-internal
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/component: gateway
  ports: [{name: internal, port: 8444}]
---
# Source: thimble/templates/monitoring.yaml
apiVersion: v1
kind: Service
metadata:
  name: thimble-metrics
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  # A part that is not ready is the one whose metrics matter most.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: thimble}
  ports: [{name: metrics, port: 9090, targetPort: metrics}]

---
# Source: thimble/templates/egress.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: thimble-egress
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy: {"rollingUpdate":{"maxSurge":1,"maxUnavailable":0}}
  selector: {"matchLabels":{"app.kubernetes.io/component":"egress","app.kubernetes.io/name":"thimble"}}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: egress
        app.kubernetes.io/instance: thimble
        app.kubernetes.io/name: thimble
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: thimble-egress
      # Used up only while audit records cannot be delivered.
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity: {"podAntiAffinity":{"preferredDuringSchedulingIgnoredDuringExecution":[{"podAffinityTerm":{"labelSelector":{"matchLabels":{"app.kubernetes.io/component":"egress","app.kubernetes.io/name":"thimble"}},"topologyKey":"kubernetes.io/hostname"},"weight":100}]}}
      containers:
        - name: thimble
          image: "registry.example.com/thimble:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [/thimble-server]
          resources: {"limits":{"memory":"1Gi"},"requests":{"cpu":"20m","memory":"64Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - egress
            - "--namespace=thimble-system"
            - "--sandbox-namespaces=thimble-sandboxes"
            - "--max-connections=256"
          env: [{"name":"THIMBLE_LOG","value":"info"},{"name":"GLIBC_TUNABLES","value":"glibc.cpu.x86_rep_movsb_threshold=0x7fffffff"}]
          ports:
            - {name: metrics, containerPort: 9090}
            - {name: internal, containerPort: 8444}
            - {name: proxy, containerPort: 3128}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 1, timeoutSeconds: 3, failureThreshold: 5}
          # It does not depend on the API server: a restart during an outage would lose the caches that still serve.
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
---
# Source: thimble/templates/gateway.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: thimble-gateway
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  strategy: {"type":"Recreate"}
  selector: {"matchLabels":{"app.kubernetes.io/component":"gateway","app.kubernetes.io/name":"thimble"}}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: gateway
        app.kubernetes.io/instance: thimble
        app.kubernetes.io/name: thimble
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: thimble-gateway
      # Used up only while audit records cannot be delivered.
      terminationGracePeriodSeconds: 120
      volumes: [{"name":"data","persistentVolumeClaim":{"claimName":"thimble-data"}}]
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity: {"podAntiAffinity":{"preferredDuringSchedulingIgnoredDuringExecution":[{"podAffinityTerm":{"labelSelector":{"matchLabels":{"app.kubernetes.io/component":"gateway","app.kubernetes.io/name":"thimble"}},"topologyKey":"kubernetes.io/hostname"},"weight":100}]}}
      containers:
        - name: thimble
          image: "registry.example.com/thimble:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [/thimble-server]
          resources: {"limits":{"memory":"2Gi"},"requests":{"cpu":"50m","memory":"128Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - gateway
            - "--namespace=thimble-system"
            - "--sandbox-namespaces=thimble-sandboxes"
            - "--audit-retention=365d"
            - "--data-dir=/data"
            - "--oidc-issuers=[]"
            - "--scheduling-timeout=3m"
            - "--spool-limit=512Mi"
          env: [{"name":"THIMBLE_LOG","value":"info"},{"name":"GLIBC_TUNABLES","value":"glibc.cpu.x86_rep_movsb_threshold=0x7fffffff"},{"name":"THIMBLE_MEMORY_LIMIT","valueFrom":{"resourceFieldRef":{"resource":"limits.memory"}}}]
          volumeMounts: [{"mountPath":"/data","name":"data"}]
          ports:
            - {name: metrics, containerPort: 9090}
            - {name: api, containerPort: 8443}
            - {name: internal, containerPort: 8444}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 1, timeoutSeconds: 3, failureThreshold: 5}
          # It does not depend on the API server: a restart during an outage would lose the caches that still serve.
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
---
# Source: thimble/templates/operator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: thimble-operator
  namespace: thimble-system
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy: {"rollingUpdate":{"maxSurge":1,"maxUnavailable":0}}
  selector: {"matchLabels":{"app.kubernetes.io/component":"operator","app.kubernetes.io/name":"thimble"}}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: operator
        app.kubernetes.io/instance: thimble
        app.kubernetes.io/name: thimble
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: thimble-operator
      # Used up only while audit records cannot be delivered.
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity: {"podAntiAffinity":{"preferredDuringSchedulingIgnoredDuringExecution":[{"podAffinityTerm":{"labelSelector":{"matchLabels":{"app.kubernetes.io/component":"operator","app.kubernetes.io/name":"thimble"}},"topologyKey":"kubernetes.io/hostname"},"weight":100}]}}
      containers:
        - name: thimble
          image: "registry.example.com/thimble:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [/thimble-server]
          resources: {"limits":{"memory":"1Gi"},"requests":{"cpu":"20m","memory":"64Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - operator
            - "--namespace=thimble-system"
            - "--sandbox-namespaces=thimble-sandboxes"
            - "--certificate-lifetime=90d"
            - "--daemon-image=registry.example.com/thimble:0.1.0"
            - "--daemon-pull-policy=IfNotPresent"
            - "--sandboxed-runtime-classes=gvisor,kata,kata-qemu,kata-clh,kata-fc"
          env: [{"name":"THIMBLE_LOG","value":"info"},{"name":"GLIBC_TUNABLES","value":"glibc.cpu.x86_rep_movsb_threshold=0x7fffffff"}]
          ports:
            - {name: metrics, containerPort: 9090}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 1, timeoutSeconds: 3, failureThreshold: 5}
          # It does not depend on the API server: a restart during an outage would lose the caches that still serve.
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
---
# Source: thimble/templates/sandbox-namespaces.yaml
apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata:
  name: coding
  namespace: thimble-sandboxes
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
# `thimble policy preset coding` prints its rules.
spec: {extends: coding}
---
# Source: thimble/templates/sandbox-namespaces.yaml
apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata:
  name: readonly
  namespace: thimble-sandboxes
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
# `thimble policy preset readonly` prints its rules.
spec: {extends: readonly}
---
# Source: thimble/templates/sandbox-namespaces.yaml
apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata:
  name: open
  namespace: thimble-sandboxes
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
# `thimble policy preset open` prints its rules.
spec: {extends: open}
---
# Source: thimble/templates/sandbox-namespaces.yaml
apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata:
  name: none
  namespace: thimble-sandboxes
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
# Added to a session's `restrict`, it stops everything.
spec:
  files: [{verdict: deny, operations: [read, write, delete], paths: ["/**"], reason: This session has been stopped.}]

---
# Source: thimble/templates/defaults.yaml
apiVersion: thimble.dev/v1alpha1
kind: SandboxTemplate
metadata:
  name: default
  namespace: thimble-sandboxes
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  image: python:3.13
  policy: coding
  warm: 2
---
# Source: thimble/templates/defaults.yaml
apiVersion: thimble.dev/v1alpha1
kind: SandboxTenant
metadata:
  name: demo
  labels:
    app.kubernetes.io/name: thimble
    app.kubernetes.io/instance: thimble
    app.kubernetes.io/version: "0.1.0"
spec:
  namespace: thimble-sandboxes
  templates: ["default"]
  quota: {"sessions":20}
  access:
    - {role: agent, serviceAccount: {namespace: thimble-system, name: thimble-demo}}
    - {role: approver, serviceAccount: {namespace: thimble-system, name: thimble-demo-approver}}
    - {role: auditor, serviceAccount: {namespace: thimble-system, name: thimble-demo-approver}}
