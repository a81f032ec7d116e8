# For KubeRay 1.6 or later. It has never been launched: see docs/cluster.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raywei
spec:
  serveConfigV2: |
    applications:
      - name: shards
        import_path: serve_app:build
        route_prefix: /
        # As in the plan, so that replicas ask for what was prewarmed.
        args: {source: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bf16, tp: 3}
        deployments:
          - name: Shards
            num_replicas: 2
            max_replicas_per_node: 1
            ray_actor_options:
              num_cpus: 1
              label_selector: {pool: llm}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # Ray requires a token by default, and this has KubeRay make one and hand it out
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # keeps replicas off the head, and the head out of a prewarm
        object-store-memory: "1073741824"
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 100}
          containers:
            - name: ray
              image: raywei:example  # a placeholder for your build of the Dockerfile
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
                - {name: plan, mountPath: /etc/raywei}  # a job's entrypoint runs on the head
          volumes:
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 2Gi}
            - name: plan
              configMap: {name: raywei-plan}
    workerGroupSpecs:
      - groupName: llm
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {pool: llm}
        rayStartParams:
          object-store-memory: "8589934592"  # 8 GiB, of which raywei may fill half
        template:
          spec:
            # No fsGroup: where it applies it makes files group-writable, and raywei refuses such a root.
            securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 100}
            initContainers:
              # The kubelet makes the host folder as root, and the store must belong to the ranks' user.
              # Never add -R: the artifacts that an earlier pod left must stay read-only.
              - name: make-root
                image: busybox:1.37
                command:
                  - sh
                  - -ec
                  - |
                    for folder in /cache/raywei /cache/huggingface; do
                      mkdir -p "$folder"
                      chmod 0700 "$folder"
                      chown 1000:100 "$folder"
                    done
                securityContext:
                  runAsNonRoot: false
                  runAsUser: 0
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
                volumeMounts:
                  - {name: cache, mountPath: /cache}
            containers:
              # Ranks run in this container, beside the raylet. In a sidecar they could not map plasma.
              - name: ray
                image: raywei:example
                env:
                  - {name: RAYWEI_ROOT, value: /cache/raywei}
                  - {name: HF_HOME, value: /cache/huggingface}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                resources:  # the memory limit includes /dev/shm; add nvidia.com/gpu for a real engine
                  requests: {cpu: "4", memory: 16Gi}
                  limits: {cpu: "4", memory: 16Gi}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
                  - {name: cache, mountPath: /cache}
            volumes:
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 9Gi}  # with less than the object store, plasma goes to disk
              - name: cache
                # Outlives the pod, so that the next one on this host starts warm. Choose a local disk.
                hostPath: {path: /var/lib/raywei, type: DirectoryOrCreate}
