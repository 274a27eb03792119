{{- $webhook := .Values.approvals.webhook }}
{{- $part := dict "root" . "name" "operator" "flags" (dict
  "daemon-image" (include "thimble.image" .)
  "daemon-pull-policy" .Values.image.pullPolicy
  "daemon-pull-secrets" .Values.image.pullSecrets
  "sandboxed-runtime-classes" .Values.sandboxes.sandboxedRuntimeClasses
  "allow-unisolated-sandboxes" .Values.allowUnisolatedSandboxes
  "allow-node-access" .Values.allowNodeAccess
  "reserve-disk" .Values.sandboxes.reserveDisk
  "extra-names" .Values.tls.extraNames
  "certificate-lifetime" .Values.tls.lifetime
  "serving-secret" (include "thimble.servingSecret" .)
  "approval-webhook-url" $webhook.url
  "approval-webhook-key" (and $webhook.url "/webhook/key")
  "approval-webhook-ca" $webhook.ca
) }}
{{- if $webhook.url }}
{{- $_ := set $part "volumes" (list (dict "name" "webhook" "secret" (dict "secretName" $webhook.secretName))) }}
{{- $_ := set $part "mounts" (list (dict "name" "webhook" "mountPath" "/webhook" "readOnly" true)) }}
{{- end }}
{{- include "thimble.part" $part }}
