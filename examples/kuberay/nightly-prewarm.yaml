# Prewarms the RayService in ray-service.yaml each night. It has never been launched: see docs/cluster.md.
#
# A RayJob selects a cluster only by its name, and a RayService's cluster gets a new name at each upgrade.
# A RayCronJob's template cannot follow that, so a CronJob looks the name up and creates the RayJob.
apiVersion: v1
kind: ConfigMap
metadata:
  name: raywei-prewarm
data:
  rayjob.yaml: |
    apiVersion: ray.io/v1
    kind: RayJob
    metadata:
      name: raywei-prewarm
    spec:
      clusterSelector:
        ray.io/cluster: ACTIVE_CLUSTER
      entrypoint: raywei prewarm -f /etc/raywei/plan.yaml
      activeDeadlineSeconds: 7200
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: raywei-prewarm
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 600
      template:
        spec:
          serviceAccountName: raywei-prewarm
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 100}
          containers:
            - name: create-rayjob
              image: kubectl:example  # a placeholder for any image with sh, sed and kubectl
              command:
                - sh
                - -ec
                - |
                  cluster=$(kubectl get rayservice raywei -o 'jsonpath={.status.activeServiceStatus.rayClusterName}')
                  [ -n "$cluster" ] || { echo "The RayService has no active cluster yet." >&2; exit 1; }
                  # In the foreground, or KubeRay may take the last night's submitter Job for the new one's.
                  kubectl delete rayjob raywei-prewarm --ignore-not-found --cascade=foreground
                  sed "s/ACTIVE_CLUSTER/$cluster/" /template/rayjob.yaml | kubectl create -f -
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: template, mountPath: /template}
          volumes:
            - name: template
              configMap: {name: raywei-prewarm}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raywei-prewarm
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: raywei-prewarm
rules:
  - apiGroups: [ray.io]
    resources: [rayservices]
    resourceNames: [raywei]
    verbs: [get]
  - apiGroups: [ray.io]
    resources: [rayjobs]
    resourceNames: [raywei-prewarm]
    verbs: [delete, get, list, watch]  # kubectl waits for the deletion
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create]  # Kubernetes cannot limit this verb to a name
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: raywei-prewarm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: raywei-prewarm}
subjects:
  - {kind: ServiceAccount, name: raywei-prewarm}
