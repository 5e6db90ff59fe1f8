# Settings shared by the gateway and agent pods.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: any
spec:
  # Otherwise a pod that is not ready blocks the start of the others.
  podManagementPolicy: Parallel
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        # Otherwise every start makes the keys group-readable.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: unpack
          image: blockhfl-agent
          command: [sh, /scripts/unpack.sh]
          workingDir: /data
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: kits, mountPath: /kit.tgz, subPathExpr: $(POD), readOnly: true}
            - {name: scripts, mountPath: /scripts, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: kits
          secret: {secretName: kits, defaultMode: 0440}
        - name: scripts
          configMap: {name: scripts}
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
