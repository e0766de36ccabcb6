{{- if .Values.removeFromOpenStack }}
{{- $command := list "kuryrctl" "uninstall" "--config-dir=/etc/kuryr" "--all" "--yes" }}
apiVersion: batch/v1
kind: Job
metadata:
  name: kuryr-removal
  namespace: kube-system
  annotations:
    helm.sh/hook: post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  # The first attempt fails if the controller is slow to stop.
  backoffLimit: 2
  ttlSecondsAfterFinished: 86400
  template:
    {{- include "kuryr.jobPod" (dict "root" . "account" "kuryr-controller" "command" $command "configMaps" (list "kuryr-config" "kuryr-bootstrap")) | nindent 4 }}
---
{{- end }}
# Helm does not know the ConfigMap that `bootstrap` writes. This hook replaces it, and is then deleted.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kuryr-bootstrap
  namespace: kube-system
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
