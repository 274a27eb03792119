{{- range $namespace := .Values.sandboxes.namespaces }}
{{- if $.Values.sandboxes.createNamespaces }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels:
    {{- include "thimble.labels" $ | nindent 4 }}
    pod-security.kubernetes.io/enforce: {{ $.Values.sandboxes.podSecurity }}
  annotations: {{- include "thimble.keep" $ | nindent 4 }}
{{- end }}
{{- with $.Values.sandboxes.resourceQuota }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: thimble
  namespace: {{ $namespace }}
  labels: {{- include "thimble.labels" $ | nindent 4 }}
spec:
  hard: {{ toJson . }}
{{- end }}
{{- range $preset := list "coding" "readonly" "open" "none" }}
---
apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata:
  name: {{ $preset }}
  namespace: {{ $namespace }}
  labels: {{- include "thimble.labels" $ | nindent 4 }}
{{- if eq $preset "none" }}
# Added to a session's `restrict`, it stops everything.
spec:
  files: [{verdict: deny, operations: [read, write, delete], paths: ["/**"], reason: This session has been stopped.}]
{{- else }}
# `thimble policy preset {{ $preset }}` prints its rules.
spec: {extends: {{ $preset }}}
{{- end }}
{{- end }}
{{- end }}
