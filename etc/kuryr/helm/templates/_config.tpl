{{- define "kuryr.apiServer" -}}
{{- $published := (lookup "v1" "ConfigMap" "kube-public" "cluster-info") | dig "data" "kubeconfig" "" | fromYaml -}}
{{- $server := .Values.apiServer | default (dig "clusters" (list dict) $published | first | dig "cluster" "server" "") -}}
{{- required "apiServer is not set, and kube-public/cluster-info does not tell it. Set it to the URL at which the nodes reach the API server, such as https://192.0.2.10:6443." $server -}}
{{- end -}}

{{/* The keys of the Secret that the controller gets, as the items of a volume. */}}
{{- define "kuryr.secretItems" -}}
{{- $openstack := .Values.openstack -}}
{{- $name := required "openstack.secretName is not set. Set it to the name of a Secret in kube-system that holds a clouds.yaml." $openstack.secretName -}}
{{- $keys := lookup "v1" "Secret" "kube-system" $name | dig "data" dict -}}
{{- $caKey := $openstack.caKey | default (hasKey $keys "cacert" | ternary "cacert" "") -}}
{{- /* `helm template` sees no cluster, so it can check nothing. */ -}}
{{- if lookup "v1" "Namespace" "" "kube-system" -}}
{{- range compact (list $openstack.cloudsKey $caKey) -}}
{{- if not (hasKey $keys .) -}}
{{- fail (printf "kube-system has no Secret %s with the key %s. Run `kubectl -n kube-system create secret generic %s --from-file %s`, or correct the values under openstack." $name . $name .) -}}
{{- end -}}
{{- end -}}
{{- end -}}
- {key: {{ quote $openstack.cloudsKey }}, path: clouds.yaml}
{{- with $caKey }}
- {key: {{ quote . }}, path: cacert}
{{- end }}
{{- end -}}

{{/* The options that the manifests' kuryr.conf sets, followed by those that the values set. */}}
{{- define "kuryr.conf" -}}
{{- $login := dict "clouds_file" "/etc/kuryr/clouds.yaml" -}}
{{- with .Values.openstack.cloud }}{{ $_ := set $login "cloud" . }}{{ end -}}
{{- if gt (len (include "kuryr.secretItems" . | fromYamlArray)) 1 }}{{ $_ := set $login "cafile" "/etc/kuryr/cacert" }}{{ end -}}
{{- $own := dict "kubernetes" (dict "api_root" (include "kuryr.apiServer" .)) "neutron" $login -}}
{{- $uncommented := regexReplaceAll "(?m)^(#.*)?\n" (.Files.Get "manifests/kuryr.conf") "" -}}
{{- range regexFindAll "(?m)^\\[.*\n([^[].*\n)+" $uncommented -1 }}{{ . }}{{ end -}}
{{- range $section, $options := mergeOverwrite $own .Values.config }}
[{{ $section }}]
{{- range $option, $value := $options }}
{{- if has $option (list "password" "token" "application_credential_secret") -}}
{{- fail (printf "config.%s.%s is a secret, and every node reads the config. Put the login into the clouds.yaml of openstack.secretName." $section $option) -}}
{{- end }}
{{- $text := kindIs "slice" $value | ternary (join "," $value) (kindIs "string" $value | ternary $value (toJson $value)) }}
{{ $option }} = "{{ replace "$" "$$" $text }}"
{{- end }}
{{ end -}}
{{- end -}}
