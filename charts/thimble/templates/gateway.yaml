{{- $storage := .Values.storage }}
{{- $s3 := $storage.s3 }}
{{- $part := dict "root" . "name" "gateway" "ports" (dict "api" 8443 "internal" 8444) "mounts" (list (dict "name" "data" "mountPath" "/data")) "flags" (dict
  "data-dir" "/data"
  "s3-bucket" $s3.bucket
  "s3-prefix" $s3.prefix
  "s3-ca" $s3.ca
  "s3-checksums" $s3.checksums
  "serving-secret" (include "thimble.servingSecret" .)
  "oidc-issuers" (toJson .Values.oidc.issuers)
  "audit-retention" $storage.retention.audit
  "snapshot-retention" $storage.retention.snapshots
  "scheduling-timeout" .Values.sandboxes.schedulingTimeout
  "spool-limit" $storage.spoolLimit
  "allowed-origins" .Values.gateway.allowedOrigins
  "otlp-endpoint" .Values.tracing.otlpEndpoint
  "handover" (and $s3.bucket "3s")
) }}
{{- $env := list (dict "name" "THIMBLE_MEMORY_LIMIT" "valueFrom" (dict "resourceFieldRef" (dict "resource" "limits.memory"))) }}
{{- if $s3.bucket }}
{{- range $name, $value := dict "AWS_REGION" $s3.region "AWS_ENDPOINT" $s3.endpoint "AWS_ALLOW_HTTP" (and (hasPrefix "http://" $s3.endpoint) "true") }}
{{- if $value }}{{ $env = append $env (dict "name" $name "value" $value) }}{{ end }}
{{- end }}
{{- $_ := set $part "envFrom" (and $s3.secretName (list (dict "secretRef" (dict "name" $s3.secretName)))) }}
{{- $_ := set $part "volumes" (list (dict "name" "data" "emptyDir" dict)) }}
{{- else }}
{{- $_ := set $part "volumes" (list (dict "name" "data" "persistentVolumeClaim" (dict "claimName" ($storage.volume.existingClaim | default "thimble-data")))) }}
{{- $_ := set $part "strategy" (dict "type" "Recreate") }}
{{- end }}
{{- include "thimble.part" (set $part "env" $env) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "thimble.metadata" (list . "thimble-gateway") | nindent 2 }}
  {{- with .Values.gateway.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.gateway.service.type }}
  {{- if ne .Values.gateway.service.type "ClusterIP" }}
  # Keeps the client's address, by which the gateway's NetworkPolicy decides.
  externalTrafficPolicy: Local
  {{- end }}
  {{- if and (eq .Values.gateway.service.type "LoadBalancer") .Values.gateway.allowFrom }}
  loadBalancerSourceRanges: {{ toJson .Values.gateway.allowFrom }}
  {{- end }}
  selector: {{- include "thimble.selector" "gateway" | nindent 4 }}
  ports:
    - name: api
      port: {{ .Values.gateway.service.port }}
      targetPort: api
      appProtocol: https
      {{- with .Values.gateway.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "thimble.metadata" (list . "thimble-gateway-internal") | nindent 2 }}
spec:
  selector: {{- include "thimble.selector" "gateway" | nindent 4 }}
  ports: [{name: internal, port: 8444}]
{{- if not (or $s3.bucket $storage.volume.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "thimble.metadata" (list . "thimble-data") | nindent 2 }}
  annotations: {{- include "thimble.keep" . | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $storage.volume.storageClassName }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources: {requests: {storage: {{ $storage.volume.size }}}}
{{- end }}
{{- with .Values.tls.certManagerIssuer }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "thimble.metadata" (list $ "thimble-gateway") | nindent 2 }}
spec:
  secretName: {{ include "thimble.servingSecret" $ }}
  issuerRef: {{ toJson . }}
  {{- $names := dict }}
  {{- range $.Values.tls.extraNames | default (list (printf "thimble-gateway.%s.svc" $.Release.Namespace)) }}
  {{- $field := ternary "ipAddresses" "dnsNames" (regexMatch "^[0-9.]+$|:" .) }}
  {{- $_ := set $names $field (append (get $names $field | default list) .) }}
  {{- end }}
  {{- toYaml $names | nindent 2 }}
{{- end }}
