{{- $labels := merge (include "thimble.labels" . | fromYaml) .Values.monitoring.labels -}}
apiVersion: v1
kind: Service
metadata:
  name: thimble-metrics
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "thimble.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  # A part that is not ready is the one whose metrics matter most.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: thimble}
  ports: [{name: metrics, port: 9090, targetPort: metrics}]
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: thimble
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "thimble.selector" "metrics" | nindent 6 }}
  endpoints: [{port: metrics}]
{{- end }}
{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: thimble
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: thimble-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  thimble.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
