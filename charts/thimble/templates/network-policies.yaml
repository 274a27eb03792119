{{/* Who may reach Thimble's own parts. The operator writes the sandboxes' policies. */}}
{{- $inside := dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" .Values.sandboxes.namespaces }}
{{- $outside := dict "namespaceSelector" (dict "matchExpressions" (list (set (deepCopy $inside) "operator" "NotIn"))) }}
{{- $ranges := .Values.gateway.allowFrom }}
{{- if and (not $ranges) (ne .Values.gateway.service.type "ClusterIP") }}{{ $ranges = list "0.0.0.0/0" "::/0" }}{{ end }}
{{- range $name := list "operator" "gateway" "egress" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "thimble.metadata" (list $ (printf "thimble-%s" $name)) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "thimble.selector" $name | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Metrics name tenants. An empty `from` would mean everyone. */}}
    {{- with $.Values.monitoring.allowFrom }}
    - from: {{ toJson . }}
      ports: [{port: 9090}]
    {{- end }}
    {{- if ne $name "operator" }}
    - from: [{podSelector: {matchLabels: {app.kubernetes.io/name: thimble}}}]
      ports: [{port: 8444}]
    {{- end }}
    {{- if eq $name "gateway" }}
    - from:
        - {{ toJson $outside }}
        {{- range $range := $ranges }}
        {{- $holes := list }}
        {{- range $.Values.clusterCidrs }}
        {{- if and (hasSuffix "/0" $range) (eq (contains ":" .) (contains ":" $range)) }}{{ $holes = append $holes . }}{{ end }}
        {{- end }}
        - ipBlock: {cidr: {{ quote $range }}{{ with $holes }}, except: {{ toJson . }}{{ end }}}
        {{- end }}
      ports: [{port: 8443}]
    {{- end }}
    {{- if eq $name "egress" }}
    - from:
        - namespaceSelector: {matchExpressions: [{{ toJson $inside }}]}
          podSelector: {matchLabels: {thimble.dev/sandbox: "true"}}
      ports: [{port: 5353, protocol: UDP}, {port: 5353}, {port: 8080}, {port: 8443}, {port: 3128}]
    # The canary of the isolation check. It is open to all, so only a sandbox's own policy can keep it out of reach.
    - ports: [{port: 8099}]
    {{- end }}
{{- end }}
