{{- define "thimble.rules" -}}
operator:
  cluster:
    - {apiGroups: [thimble.dev], resources: [sandboxtenants], verbs: [get, list, watch]}
    - {apiGroups: [thimble.dev], resources: [sandboxtenants/status], verbs: [patch]}
    - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
    - apiGroups: [apiextensions.k8s.io]
      resources: [customresourcedefinitions]
      resourceNames:
        - commandpolicies.thimble.dev
        - sandboxapprovals.thimble.dev
        - sandboxsessions.thimble.dev
        - sandboxtemplates.thimble.dev
        - sandboxtenants.thimble.dev
      verbs: [create, patch]
  system:
    - {apiGroups: [""], resources: [secrets], verbs: [create]}
    - apiGroups: [""]
      resources: [secrets]
      resourceNames: [thimble-authorities, thimble-keys, thimble-gateway-tls, thimble-operator-identity, thimble-gateway-identity, thimble-egress-identity]
      verbs: [get, list, watch, update]
    {{- with include "thimble.servingSecret" . }}
    - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [get]}
    {{- end }}
    - {apiGroups: [""], resources: [configmaps], resourceNames: [thimble-ca], verbs: [get, create, patch]}
    - {apiGroups: [""], resources: [services], resourceNames: [thimble-egress], verbs: [get]}
    - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
    # The uninstall hook stops the operator.
    - {apiGroups: [apps], resources: [deployments/scale], resourceNames: [thimble-operator], verbs: [patch]}
  sandboxes:
    - {apiGroups: [thimble.dev], resources: [sandboxtemplates, commandpolicies], verbs: [get, list, watch]}
    - {apiGroups: [thimble.dev], resources: [sandboxsessions], verbs: [get, list, watch, patch, delete]}
    - {apiGroups: [thimble.dev], resources: [sandboxapprovals], verbs: [get, list, watch, delete]}
    - apiGroups: [thimble.dev]
      resources: [sandboxsessions/status, sandboxtemplates/status, commandpolicies/status, sandboxapprovals/status]
      verbs: [patch]
    - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
    - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch, create, patch, delete]}
    - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, create, delete]}
    - {apiGroups: [""], resources: [secrets], verbs: [delete]}
    - {apiGroups: [""], resources: [configmaps], resourceNames: [thimble-trust], verbs: [get, create, patch]}
    - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
gateway:
  cluster:
    - {apiGroups: [thimble.dev], resources: [sandboxtenants], verbs: [list, watch]}
    - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
    - {nonResourceURLs: [/openid/v1/jwks], verbs: [get]}
  system:
    - apiGroups: [""]
      resources: [secrets]
      resourceNames: [thimble-keys, thimble-gateway-identity, {{ include "thimble.servingSecret" . | default "thimble-gateway-tls" | quote }}]
      verbs: [list, watch]
    - {apiGroups: [""], resources: [services], resourceNames: [thimble-egress], verbs: [get]}
    - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  sandboxes:
    - {apiGroups: [thimble.dev], resources: [sandboxtemplates, commandpolicies], verbs: [list, watch]}
    - {apiGroups: [thimble.dev], resources: [sandboxsessions], verbs: [get, list, watch, create, patch, delete]}
    - {apiGroups: [thimble.dev], resources: [sandboxapprovals], verbs: [get, list, watch, create]}
    - {apiGroups: [thimble.dev], resources: [sandboxsessions/status, sandboxapprovals/status], verbs: [patch]}
    - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
    # Credential slots. Setting an owner needs the right to delete.
    - {apiGroups: [""], resources: [secrets], verbs: [create, patch, delete]}
egress:
  cluster:
    - {apiGroups: [thimble.dev], resources: [sandboxtenants], verbs: [list, watch]}
  system:
    - {apiGroups: [""], resources: [secrets], resourceNames: [thimble-egress-identity], verbs: [list, watch]}
    - {apiGroups: [""], resources: [services], resourceNames: [thimble-egress], verbs: [get]}
  sandboxes:
    - {apiGroups: [thimble.dev], resources: [sandboxsessions, sandboxtemplates], verbs: [list, watch]}
    - {apiGroups: [""], resources: [pods, secrets], verbs: [list, watch]}
{{- end }}

{{- $isOpenShift := ternary .Values.openshift (.Capabilities.APIVersions.Has "security.openshift.io/v1") (kindIs "bool" .Values.openshift) }}
{{- range $part, $rules := include "thimble.rules" . | fromYaml }}
{{- if $isOpenShift }}
{{- /* The default constraint gives a namespace's pods one user id. Each sandbox needs its own, for its limit on processes. */}}
{{- $anyUser := dict "apiGroups" (list "security.openshift.io") "resources" (list "securitycontextconstraints") "resourceNames" (list "nonroot-v2") "verbs" (list "use") }}
{{- $_ := set $rules "system" (append $rules.system $anyUser) }}
{{- if eq $part "operator" }}{{ $_ := set $rules "sandboxes" (append $rules.sandboxes $anyUser) }}{{ end }}
{{- end }}
{{- $places := list (list "ClusterRole" "" $rules.cluster) (list "Role" $.Release.Namespace $rules.system) }}
{{- range $.Values.sandboxes.namespaces }}{{ $places = append $places (list "Role" . $rules.sandboxes) }}{{ end }}
{{- range $places }}
{{- $kind := first . }}
{{- $metadata := dict "name" (printf "thimble-%s" $part) "labels" (include "thimble.labels" $ | fromYaml) }}
{{- with index . 1 }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  {{- range last . }}
  - {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name }}}
subjects: [{kind: ServiceAccount, name: {{ $metadata.name }}, namespace: {{ $.Release.Namespace }}}]
{{- end }}
{{- end }}
