apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gateway
spec:
  serviceName: gateway
  # A second replica would use the same signing key.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gateway}
      annotations: {kubectl.kubernetes.io/default-container: gateway}
    spec:
      # The gateway signals the broker when rights or certificates change.
      shareProcessNamespace: true
      containers:
        - name: gateway
          image: blockhfl-gateway
          env:
            - {name: BLOCKHFL_HTTP__LISTEN, value: "0.0.0.0:7480"}
            - {name: BLOCKHFL_STORE, value: "http://127.0.0.1:5001"}
          envFrom:
            - configMapRef: {name: gateway}
          ports:
            - {name: grpc, containerPort: 7443}
            - {name: http, containerPort: 7480}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            # The site's readiness depends on agents and peers, and would block a rollout.
            httpGet: {path: "/readyz?scope=gateway", port: http, scheme: HTTPS}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 384Mi}
          volumeMounts:
            - {name: data, mountPath: /data, subPath: kit}
            - {name: tmp, mountPath: /tmp}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        - name: broker
          image: eclipse-mosquitto:2.0.22
          command: [sh, /scripts/broker.sh]
          workingDir: /data
          ports:
            - {name: mqtt, containerPort: 8883}
          readinessProbe:
            # Checks that port 8883 is listening. Connections without a certificate would fill the log.
            exec: {command: [grep, -q, ":22B3 00000000:0000 0A", /proc/net/tcp]}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          volumeMounts:
            - {name: data, mountPath: /data, subPath: kit/broker}
            - {name: scripts, mountPath: /scripts, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        - name: kubo
          image: ipfs/kubo:v0.40.1
          command: [sh, /scripts/kubo.sh]
          env:
            - {name: IPFS_PATH, value: /data/ipfs}
          readinessProbe:
            exec: {command: [ipfs, --api, /ip4/127.0.0.1/tcp/5001, id]}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          volumeMounts:
            - {name: kubo, mountPath: /data/ipfs}
            - {name: scripts, mountPath: /scripts, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 5Gi}}
    - metadata: {name: kubo}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 5Gi}}
