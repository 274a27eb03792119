# An agent backend in the namespace `app`. The SDKs find the gateway, the token and the CA with no settings.
# A pod can mount only its own namespace's ConfigMaps, so first copy the gateway's CA there:
#
#   kubectl -n thimble-system get configmap thimble-ca -o jsonpath='{.data.ca\.crt}' >ca.crt
#   kubectl -n app create configmap thimble-ca --from-file=ca.crt
apiVersion: thimble.dev/v1alpha1
kind: SandboxTenant
metadata:
  name: app
spec:
  templates: [default]
  access:
    - {role: agent, serviceAccount: {namespace: app, name: backend}}
---
# It needs no rights in Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: backend
  namespace: app
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: backend
  namespace: app
spec:
  selector:
    matchLabels: {app: backend}
  template:
    metadata:
      labels: {app: backend}
    spec:
      serviceAccountName: backend
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: backend
          image: registry.example.com/backend:1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: thimble, mountPath: /var/run/secrets/thimble, readOnly: true}
      volumes:
        - name: thimble
          projected:
            sources:
              # The kubelet rotates it. Its audience makes it useless against the API server.
              - serviceAccountToken: {path: token, audience: thimble, expirationSeconds: 3600}
              - configMap: {name: thimble-ca}
