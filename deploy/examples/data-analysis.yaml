# Any code may run, since there is nowhere to send the data and no way to change it. What a command prints still
# reaches the model.
apiVersion: v1
kind: ConfigMap
metadata:
  name: sales-data
  namespace: thimble-sandboxes
data:
  sales.csv: |
    region,amount
    north,120
    south,80
---
apiVersion: thimble.dev/v1alpha1
kind: SandboxTemplate
metadata:
  name: data-analysis
  namespace: thimble-sandboxes
spec:
  image: python:3.13
  policy: open
  warm: 1
  resources: {cpu: "2", memory: 4Gi}
  egress: []
  egressOnRequest: []
  podTemplate:
    spec:
      volumes:
        # For more data, use a persistentVolumeClaim or nfs volume. Thimble makes those read-only too.
        - {name: data, configMap: {name: sales-data}}
      containers:
        - name: sandbox
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
