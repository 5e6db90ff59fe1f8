apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: agent
spec:
  serviceName: agent
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: agent}
    spec:
      # Makes the pause container PID 1. As PID 1, the agent would discard a SIGTERM during interpreter startup.
      shareProcessNamespace: true
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: agent}
      containers:
        - name: agent
          image: blockhfl-agent
          env:
            - {name: BLOCKHFL_HTTP__LISTEN, value: "0.0.0.0:7481"}
          ports:
            - {name: http, containerPort: 7481}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 384Mi}
          volumeMounts:
            - {name: data, mountPath: /data, subPath: kit}
            - {name: tmp, mountPath: /tmp}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
