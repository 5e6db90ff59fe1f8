# Three sites on one machine, with a development chain. docs/containers.md explains it.
name: blockhfl

x-confined: &confined
  user: "1000:1000"
  # PID 1 discards a SIGTERM that arrives before it has installed a handler, so no service runs as PID 1.
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: ["/tmp:size=64m,mode=1777"]
  restart: unless-stopped
  logging: {driver: local}

x-healthcheck-timing: &healthcheck-timing
  interval: 15s
  timeout: 10s
  start_period: 5m
  start_interval: 2s

x-gateway-image: &gateway-image
  image: blockhfl-gateway
  pull_policy: never

x-agent-image: &agent-image
  image: blockhfl-agent
  pull_policy: never

# Owns a site's network and PID namespaces, so that its gateway and broker can restart independently.
x-site: &site
  <<: [*confined, *gateway-image]
  entrypoint: [sleep, infinity]

x-kubo: &kubo
  <<: *confined
  image: ipfs/kubo:v0.40.1
  entrypoint: [sh, /kubo.sh]
  environment: {IPFS_PATH: /data/ipfs}
  healthcheck:
    <<: *healthcheck-timing
    test: [CMD, ipfs, --api, /ip4/127.0.0.1/tcp/5001, id]

x-kubo-script: &kubo-script ./kubernetes/base/kubo.sh:/kubo.sh:ro

x-broker-script: &broker-script ./kubernetes/base/broker.sh:/broker.sh:ro

x-mosquitto: &mosquitto
  <<: *confined
  image: eclipse-mosquitto:2.0.22
  working_dir: /data

x-broker: &broker
  <<: *mosquitto
  entrypoint: [sh, /broker.sh]
  healthcheck:
    <<: *healthcheck-timing
    # Checks that port 8883 is listening. A connection would require a client certificate.
    test: [CMD, grep, -q, ":22B3 00000000:0000 0A", /proc/net/tcp]

x-gateway: &gateway
  <<: [*confined, *gateway-image]
  environment: {BLOCKHFL_HTTP__LISTEN: "0.0.0.0:7480"}
  # Agents wait for this check, so it must not depend on them, as the site's readiness does.
  healthcheck:
    <<: *healthcheck-timing
    test:
      - CMD
      - python
      - -c
      - >-
        import ssl, urllib.request as web;
        web.urlopen("https://127.0.0.1:7480/readyz?scope=gateway", context=ssl._create_unverified_context())

x-agent: &agent
  <<: [*confined, *agent-image]
  environment: {BLOCKHFL_HTTP__LISTEN: "127.0.0.1:7481"}
  healthcheck:
    <<: *healthcheck-timing
    test: [CMD, python, -c, 'import urllib.request as web; web.urlopen("http://127.0.0.1:7481/healthz")']

x-client: &client
  <<: *mosquitto
  profiles: [clients]
  restart: "no"
  networks: [site-1]

# A subdirectory of the owner's volume. Without `nocopy`, the engine reads it before `provision` has created it.
x-kit: &kit {type: volume, source: owner, target: /data}

x-healthy: &healthy {condition: service_healthy}
x-completed: &completed {condition: service_completed_successfully}

services:
  chain:
    <<: *confined
    image: ghcr.io/foundry-rs/foundry:v1.7.1
    entrypoint: [bash, /anvil.sh, /home/foundry, --host, 0.0.0.0, --quiet, --state-interval, "5"]
    networks: [backbone]
    volumes: ["chain:/home/foundry", "./anvil.sh:/anvil.sh:ro"]
    healthcheck:
      <<: *healthcheck-timing
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8545"]

  provision:
    <<: [*confined, *gateway-image]
    build: {context: .., dockerfile: docker/Dockerfile, target: gateway}
    entrypoint: []
    command: [sh, /provision.sh]
    restart: "no"
    network_mode: service:site-1
    volumes: ["owner:/data", "./provision.sh:/provision.sh:ro"]
    depends_on: {chain: *healthy, kubo-1: *healthy}

  site-1:
    <<: *site
    networks: [backbone, site-1]
    ports: ["127.0.0.1:7481:7480"]
  kubo-1:
    <<: *kubo
    network_mode: service:site-1
    volumes: ["kubo-1:/data/ipfs", *kubo-script]
  broker-1:
    <<: *broker
    network_mode: service:site-1
    pid: service:site-1
    volumes: [{<<: *kit, volume: {nocopy: true, subpath: fleet/kits/site-1/broker}}, *broker-script]
    depends_on: {provision: *completed}
  gateway-1:
    <<: *gateway
    network_mode: service:site-1
    pid: service:site-1
    volumes: [{<<: *kit, volume: {nocopy: true, subpath: fleet/kits/site-1}}]
    depends_on: {chain: *healthy, kubo-1: *healthy, broker-1: *healthy}
  agent-1:
    <<: *agent
    build: {context: .., dockerfile: docker/Dockerfile, target: agent}
    networks: [site-1]
    volumes: [{<<: *kit, volume: {nocopy: true, subpath: fleet/kits/agent-1}}]
    depends_on: {gateway-1: *healthy}

  site-2:
    <<: *site
    networks: [backbone, site-2]
    ports: ["127.0.0.1:7482:7480"]
  kubo-2:
    <<: *kubo
    network_mode: service:site-2
    volumes: ["kubo-2:/data/ipfs", *kubo-script]
  broker-2:
    <<: *broker
    network_mode: service:site-2
    pid: service:site-2
    volumes: [{<<: *kit, volume: {nocopy: true, subpath: fleet/kits/site-2/broker}}, *broker-script]
    depends_on: {provision: *completed}
  gateway-2:
    <<: *gateway
    network_mode: service:site-2
    pid: service:site-2
    volumes: [{<<: *kit, volume: {nocopy: true, subpath: fleet/kits/site-2}}]
    depends_on: {chain: *healthy, kubo-2: *healthy, broker-2: *healthy}
  agent-2:
    <<: *agent
    networks: [site-2]
    volumes: [{<<: *kit, volume: {nocopy: true, subpath: fleet/kits/agent-2}}]
    depends_on: {gateway-2: *healthy}

  site-3:
    <<: *site
    networks: [backbone, site-3]
    ports: ["127.0.0.1:7483:7480"]
  kubo-3:
    <<: *kubo
    network_mode: service:site-3
    volumes: ["kubo-3:/data/ipfs", *kubo-script]
  broker-3:
    <<: *broker
    network_mode: service:site-3
    pid: service:site-3
    volumes: [{<<: *kit, volume: {nocopy: true, subpath: fleet/kits/site-3/broker}}, *broker-script]
    depends_on: {provision: *completed}
  gateway-3:
    <<: *gateway
    network_mode: service:site-3
    pid: service:site-3
    volumes: [{<<: *kit, volume: {nocopy: true, subpath: fleet/kits/site-3}}]
    depends_on: {chain: *healthy, kubo-3: *healthy, broker-3: *healthy}
  agent-3:
    <<: *agent
    networks: [site-3]
    volumes: [{<<: *kit, volume: {nocopy: true, subpath: fleet/kits/agent-3}}]
    depends_on: {gateway-3: *healthy}

  door:
    <<: *client
    entrypoint: >-
      mosquitto_pub -h site-1 -p 8883 --cafile authority.pem --cert tls.pem --key tls.key
      -t blockhfl/site-1/rows/door -q 1
    volumes: [{<<: *kit, volume: {nocopy: true, subpath: fleet/kits/door}}]
  siem:
    <<: *client
    entrypoint: >-
      mosquitto_sub -h site-1 -p 8883 --cafile authority.pem --cert tls.pem --key tls.key
      -t blockhfl/site-1/alerts/+
    volumes: [{<<: *kit, volume: {nocopy: true, subpath: fleet/kits/siem}}]

networks:
  backbone: {internal: true}
  site-1:
  site-2:
  site-3:

volumes:
  owner:
  chain:
  kubo-1:
  kubo-2:
  kubo-3:
