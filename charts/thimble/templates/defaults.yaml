{{- if .Values.defaultTemplate.enabled }}
apiVersion: thimble.dev/v1alpha1
kind: SandboxTemplate
metadata:
  name: default
  namespace: {{ first .Values.sandboxes.namespaces }}
  labels: {{- include "thimble.labels" . | nindent 4 }}
spec: {{- toYaml .Values.defaultTemplate.spec | nindent 2 }}
{{- end }}
{{- if .Values.demoTenant.enabled }}
---
apiVersion: thimble.dev/v1alpha1
kind: SandboxTenant
metadata:
  name: demo
  labels: {{- include "thimble.labels" . | nindent 4 }}
spec:
  namespace: {{ first .Values.sandboxes.namespaces }}
  templates: {{ toJson .Values.demoTenant.templates }}
  quota: {{ toJson .Values.demoTenant.quota }}
  access:
    - {role: agent, serviceAccount: {namespace: {{ .Release.Namespace }}, name: thimble-demo}}
    - {role: approver, serviceAccount: {namespace: {{ .Release.Namespace }}, name: thimble-demo-approver}}
    - {role: auditor, serviceAccount: {namespace: {{ .Release.Namespace }}, name: thimble-demo-approver}}
{{- range list "thimble-demo" "thimble-demo-approver" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "thimble.metadata" (list $ .) | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
{{- end }}
