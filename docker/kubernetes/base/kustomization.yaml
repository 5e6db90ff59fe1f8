# The base for one site. An overlay in ../sites sets the site's name and chain.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - network.yaml
  - gateway.yaml
  - agent.yaml
patches:
  - path: pod.yaml
    target: {kind: StatefulSet}
  # So that a gateway's node pulls one of the two images only.
  - target: {kind: StatefulSet, name: gateway}
    patch: |
      - {op: replace, path: /spec/template/spec/initContainers/0/image, value: blockhfl-gateway}
configMapGenerator:
  - name: scripts
    files: [broker.sh, kubo.sh, unpack.sh]
