{{- if has .Release.Namespace .Values.sandboxes.namespaces }}
{{- fail "sandboxes.namespaces must not include Thimble's own namespace, which holds its keys." }}
{{- end }}
{{- if and (gt (int .Values.gateway.replicas) 1) (not .Values.storage.s3.bucket) }}
{{- fail "gateway.replicas above 1 needs storage.s3.bucket: replicas with a volume each would split the stored data." }}
{{- end }}
{{- if and .Values.storage.s3.bucket .Values.storage.volume.existingClaim }}
{{- fail "Give storage.s3.bucket or storage.volume.existingClaim, not both: there is one store." }}
{{- end }}
{{- range $name, $value := .Values.storage.s3 }}
{{- if and $value (not $.Values.storage.s3.bucket) }}
{{- fail (printf "storage.s3.%s needs storage.s3.bucket: without a bucket, everything is stored on a volume." $name) }}
{{- end }}
{{- end }}
{{- if and .Values.egress.upstreamProxy.url .Values.egress.upstreamProxy.secretName }}
{{- fail "Give egress.upstreamProxy.url or .secretName, not both: the Secret holds the whole URL." }}
{{- end }}
{{- if and .Values.tls.existingSecret .Values.tls.certManagerIssuer }}
{{- fail "Give tls.existingSecret or tls.certManagerIssuer, not both." }}
{{- end }}
{{- if and .Values.approvals.webhook.url (not .Values.approvals.webhook.secretName) }}
{{- fail "approvals.webhook.url needs approvals.webhook.secretName: announcements are signed." }}
{{- end }}
{{- if and .Values.demoTenant.enabled (has "default" .Values.demoTenant.templates) (not .Values.defaultTemplate.enabled) }}
{{- fail "demoTenant.enabled needs defaultTemplate.enabled." }}
{{- end }}
{{- if and .Values.monitoring.serviceMonitor (not .Values.monitoring.allowFrom) }}
{{- fail "monitoring.serviceMonitor needs monitoring.allowFrom: the metrics are closed to every pod that it does not name." }}
{{- end }}
