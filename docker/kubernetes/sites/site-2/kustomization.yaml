# A site with several agents, each enrolled with a different --sensors list.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: site-2
resources: [../../base]
images:
  - {name: blockhfl-gateway, newName: registry.example.org/blockhfl-gateway, newTag: 0.1.0}
  - {name: blockhfl-agent, newName: registry.example.org/blockhfl-agent, newTag: 0.1.0}
configMapGenerator:
  - name: gateway
    literals: ["BLOCKHFL_CHAIN=http://chain.example.org:8545"]
replicas:
  - {name: agent, count: 3}
# The pods, and k3s's load balancer, stay on the site's own nodes.
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/nodeSelector, value: {blockhfl/site: site-2}}
  - target: {kind: Service}
    patch: |
      - {op: add, path: /metadata/labels, value: {svccontroller.k3s.cattle.io/lbpool: site-2}}
