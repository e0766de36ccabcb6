{{- /* Prepares OpenStack before anything else is installed, so a cloud that lacks something gets no half install. */ -}}
{{- if not .Values.removeFromOpenStack }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $annotations := toJson $hook }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: kuryr-bootstrap, namespace: kube-system, annotations: {{ $annotations }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "kuryr:bootstrap", annotations: {{ $annotations }}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  {{- if and (semverCompare "<1.33.0-0" .Capabilities.KubeVersion.Version) (not .Values.network.serviceRanges) }}
  # This Kubernetes tells its Service range only when it refuses the dry run of a Service.
  - {apiGroups: [""], resources: [services], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "kuryr:bootstrap", annotations: {{ $annotations }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kuryr:bootstrap"}
subjects: [{kind: ServiceAccount, name: kuryr-bootstrap, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "kuryr:bootstrap", namespace: kube-system, annotations: {{ $annotations }}}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kuryr-bootstrap], verbs: [get, create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "kuryr:bootstrap", namespace: kube-system, annotations: {{ $annotations }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "kuryr:bootstrap"}
subjects: [{kind: ServiceAccount, name: kuryr-bootstrap, namespace: kube-system}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: kuryr-bootstrap-input, namespace: kube-system, annotations: {{ $annotations }}}
data:
  kuryr.conf: |
    {{- include "kuryr.conf" . | trim | nindent 4 }}
---
{{- $command := list "kuryrctl" "bootstrap" "--directory=/etc/kuryr" "--config-map=kuryr-bootstrap" }}
{{- $network := .Values.network }}
{{- $flags := dict "pod-range" $network.podRanges "service-range" $network.serviceRanges "admit" $network.admit "router" $network.router }}
{{- range $flag, $value := $flags }}
{{- /* Kubernetes would expand $(NAME) in a command. */}}
{{- with $value }}{{ $command = append $command (printf "--%s=%s" $flag (join "," . | replace "$" "$$")) }}{{ end }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: kuryr-bootstrap
  namespace: kube-system
  annotations:
    helm.sh/hook: {{ get $hook "helm.sh/hook" }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # Its log says what only an administrator could add, so it is kept for a while.
  ttlSecondsAfterFinished: 3600
  template:
    {{- include "kuryr.jobPod" (dict "root" . "account" "kuryr-bootstrap" "command" $command "configMaps" (list "kuryr-bootstrap-input")) | nindent 4 }}
{{- end }}
