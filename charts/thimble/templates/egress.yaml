{{- $egress := .Values.egress }}
{{- $part := dict "root" . "name" "egress" "ports" (dict "proxy" 3128 "internal" 8444) "flags" (dict
  "max-connections" (int $egress.maxConnections)
  "extra-ca" $egress.extraCa
  "upstream-proxy" $egress.upstreamProxy.url
  "upstream-bypass" $egress.upstreamProxy.bypass
) }}
{{- with $egress.upstreamProxy.secretName }}
{{- $_ := set $part "env" (list (dict "name" "THIMBLE_UPSTREAM_PROXY" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "url")))) }}
{{- end }}
{{- include "thimble.part" $part }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "thimble.metadata" (list . "thimble-egress") | nindent 2 }}
spec:
  {{- with $egress.clusterIP }}
  clusterIP: {{ . | quote }}
  {{- end }}
  selector: {{- include "thimble.selector" "egress" | nindent 4 }}
  ports:
    - {name: dns, port: 53, targetPort: 5353, protocol: UDP}
    - {name: dns-tcp, port: 53, targetPort: 5353}
    - {name: http, port: 80, targetPort: 8080}
    - {name: tls, port: 443, targetPort: 8443}
    - {name: proxy, port: 3128}
