{{/* Names are fixed, since a cluster has one install: tenants and definitions are cluster-wide. */}}

{{- define "thimble.labels" -}}
app.kubernetes.io/name: thimble
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "thimble.selector" -}}
app.kubernetes.io/name: thimble
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ name), for an object in Thimble's own namespace. */}}
{{- define "thimble.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (first .).Release.Namespace }}
labels: {{- include "thimble.labels" (first .) | nindent 2 }}
{{- end }}

{{/* For what holds users' data, or keeps sandboxes isolated. */}}
{{- define "thimble.keep" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false
{{- end }}

{{- define "thimble.image" -}}
{{- with .Values.image -}}
{{ list .registry .repository | compact | join "/" }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{/* Empty if the operator issues the gateway's certificate. */}}
{{- define "thimble.servingSecret" -}}
{{ if .Values.tls.certManagerIssuer }}thimble-gateway-issued{{ else }}{{ .Values.tls.existingSecret }}{{ end }}
{{- end }}

{{/* Takes a dict, and makes a list of flags of its entries that have a value. */}}
{{- define "thimble.flags" -}}
{{- range $flag, $value := . }}
{{- if kindIs "bool" $value }}
{{- if $value }}
- --{{ $flag }}
{{- end }}
{{- else if $value }}
- {{ printf "--%s=%v" $flag (ternary (join "," $value) $value (kindIs "slice" $value)) | replace "$(" "$$(" | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "thimble.installFlags" -}}
{{ include "thimble.flags" (dict "namespace" .Release.Namespace "sandbox-namespaces" .Values.sandboxes.namespaces "cluster-cidrs" .Values.clusterCidrs) | trim }}
{{- end }}

{{/* Takes (list $ settings): the start of a pod's spec, up to and including the start of its one container. */}}
{{- define "thimble.podSpec" -}}
{{- $ := first . }}
{{- $part := index . 1 -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" }}
{{- with index $part $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
containers:
  - name: thimble
    image: {{ include "thimble.image" $ | quote }}
    imagePullPolicy: {{ $.Values.image.pullPolicy }}
    command: [/thimble-server]
    resources: {{ toJson $part.resources }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
{{- end }}

{{/*
A part's ServiceAccount, Deployment and disruption budget. Takes a dict of root, name, flags, and optionally ports, env,
envFrom, mounts, volumes and strategy.
*/}}
{{- define "thimble.part" -}}
{{- $root := .root }}
{{- $part := index $root.Values .name }}
{{- $name := printf "thimble-%s" .name }}
{{- $own := dict "matchLabels" (include "thimble.selector" .name | fromYaml) }}
{{- $apart := dict "weight" 100 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $own) }}
{{- $affinity := $part.affinity | default (dict "podAntiAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" (list $apart))) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "thimble.metadata" (list $root $name) | nindent 2 }}
  {{- with $part.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "thimble.metadata" (list $root $name) | nindent 2 }}
spec:
  replicas: {{ $part.replicas }}
  strategy: {{ .strategy | default (dict "rollingUpdate" (dict "maxUnavailable" 0 "maxSurge" 1)) | toJson }}
  selector: {{ toJson $own }}
  template:
    metadata:
      labels: {{- merge (dict) $own.matchLabels (include "thimble.labels" $root | fromYaml) $part.podLabels | toYaml | nindent 8 }}
      {{- with $part.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # Used up only while audit records cannot be delivered.
      terminationGracePeriodSeconds: 120
      {{- with .volumes }}
      volumes: {{ toJson . }}
      {{- end }}
      {{- include "thimble.podSpec" (list $root (set (deepCopy $part) "affinity" $affinity)) | nindent 6 }}
          args:
            - {{ .name }}
            {{- include "thimble.installFlags" $root | nindent 12 }}
            {{- include "thimble.flags" .flags | trim | nindent 12 }}
          {{- /* Before 2.40, glibc copies with an instruction that AMD's Zen runs slowly between page-aligned buffers. */}}
          {{- $copying := dict "name" "GLIBC_TUNABLES" "value" "glibc.cpu.x86_rep_movsb_threshold=0x7fffffff" }}
          env: {{ concat (list (dict "name" "THIMBLE_LOG" "value" $root.Values.logLevel) $copying) (.env | default list) | toJson }}
          {{- with .envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          {{- with .mounts }}
          volumeMounts: {{ toJson . }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 9090}
            {{- range $port, $number := .ports }}
            - {name: {{ $port }}, containerPort: {{ $number }}}
            {{- end }}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 1, timeoutSeconds: 3, failureThreshold: 5}
          # It does not depend on the API server: a restart during an outage would lose the caches that still serve.
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
{{- if gt (int $part.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "thimble.metadata" (list $root $name) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {{ toJson $own }}
{{- end }}
{{- end }}
