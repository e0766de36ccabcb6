{{- /* The objects are those of the manifests, which `manifests` links to, so that the two cannot drift apart. */ -}}
{{ .Files.Get "manifests/rbac.yaml" }}
{{- if .Values.admissionPolicies }}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- fail "The admission policies need Kubernetes 1.30. Without them, any node can change another's status, and tenants can forge Kuryr's custom resources. To accept that, set admissionPolicies to false." }}
{{- end }}
---
{{ .Files.Get "manifests/admission.yaml" }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: kuryr-config, namespace: kube-system}
data:
  kuryr.conf: |
    {{- include "kuryr.conf" . | trim | nindent 4 }}
---
{{- $controller := include "kuryr.controller" (list . "kuryr-config" "kuryr-bootstrap") | fromYaml }}
{{- $_ := set $controller.spec "replicas" (ternary 0 .Values.controller.replicas .Values.removeFromOpenStack) }}
{{ toYaml $controller }}
---
{{- $daemon := include "kuryr.workload" (list . "daemon.yaml" .Values.daemon) | fromYaml }}
{{- range $daemon.spec.template.spec.volumes }}
{{- if eq .name "plugins" }}{{ $_ := set .hostPath "path" $.Values.daemon.pluginDirectory }}{{ end }}
{{- end }}
{{ toYaml $daemon }}
