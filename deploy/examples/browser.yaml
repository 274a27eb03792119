# A browser beside the sandbox, which commands drive at localhost:9222. It shares the pod's network, so it reaches
# only what the template grants. Its limits count against the tenant's quota.
apiVersion: thimble.dev/v1alpha1
kind: SandboxTemplate
metadata:
  name: browser
  namespace: thimble-sandboxes
spec:
  image: python:3.13
  policy: coding
  warm: 1
  egress:
    - {hosts: [example.com, "*.example.com"]}
  podTemplate:
    spec:
      volumes:
        - {name: browser-tmp, emptyDir: {sizeLimit: 512Mi}}
      containers:
        - name: browser
          # Any image with Chromium.
          image: registry.example.com/chromium:1
          command: [chromium]
          # Chromium's own sandbox needs privileges that the pod lacks. The pod is the boundary.
          args:
            - --headless
            - --no-sandbox
            - --disable-dev-shm-usage
            - --user-data-dir=/tmp/profile
            - --remote-debugging-port=9222
          env:
            - {name: HOME, value: /tmp}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
            limits: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: browser-tmp, mountPath: /tmp}
