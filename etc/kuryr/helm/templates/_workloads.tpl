{{/* Takes the root, the name of a manifest and that workload's values. Returns the manifest with the values applied. */}}
{{- define "kuryr.workload" -}}
{{- $root := index . 0 -}}
{{- $workload := $root.Files.Get (printf "manifests/%s" (index . 1)) | fromYaml -}}
{{- $values := index . 2 -}}
{{- $image := $root.Values.image -}}
{{- $pod := $workload.spec.template.spec -}}
{{- $container := first $pod.containers -}}
{{- $_ := set $container "image" (printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion)) -}}
{{- $_ = set $container "imagePullPolicy" $image.pullPolicy -}}
{{- with $values.resources }}{{ $_ = set $container "resources" . }}{{ end -}}
{{- with $image.pullSecrets }}{{ $_ = set $pod "imagePullSecrets" . }}{{ end -}}
{{- $_ = set $pod "nodeSelector" (mergeOverwrite $pod.nodeSelector $values.nodeSelector) -}}
{{- $_ = set $pod "tolerations" (concat $pod.tolerations $values.tolerations) -}}
{{- /* The services read their options when they start, so a change must replace the pods. */ -}}
{{- $digest := list (include "kuryr.conf" $root) $root.Values.network | toJson | sha256sum -}}
{{- $annotations := merge (dict "kuryr.openstack.org/config-digest" $digest) $values.podAnnotations -}}
{{- $_ = set $workload.spec.template.metadata "annotations" $annotations -}}
{{- toYaml $workload -}}
{{- end -}}

{{/* Takes the root and names of ConfigMaps. Returns the controller, with those and the clouds.yaml in /etc/kuryr. */}}
{{- define "kuryr.controller" -}}
{{- $root := first . -}}
{{- $controller := include "kuryr.workload" (list $root "controller.yaml" $root.Values.controller) | fromYaml -}}
{{- $items := include "kuryr.secretItems" $root | fromYamlArray -}}
{{- $sources := list (dict "secret" (dict "name" $root.Values.openstack.secretName "items" $items)) -}}
{{- range rest . }}{{ $sources = append $sources (dict "configMap" (dict "name" .)) }}{{ end -}}
{{- range $controller.spec.template.spec.volumes -}}
{{- if eq .name "config" }}{{ $_ := set .projected "sources" $sources }}{{ end -}}
{{- end -}}
{{- toYaml $controller -}}
{{- end -}}

{{/* Returns the template of a Job's pod, which runs `command` where and as the controller would run. */}}
{{- define "kuryr.jobPod" -}}
{{- $pod := (include "kuryr.controller" (prepend .configMaps .root) | fromYaml).spec.template.spec -}}
{{- $container := omit (first $pod.containers) "ports" "livenessProbe" "readinessProbe" -}}
{{- $_ := mergeOverwrite $container (dict "name" "kuryrctl" "command" .command) -}}
{{- $_ = mergeOverwrite $pod (dict "containers" (list $container) "restartPolicy" "Never" "serviceAccountName" .account) -}}
{{- toYaml (dict "spec" $pod) -}}
{{- end -}}
