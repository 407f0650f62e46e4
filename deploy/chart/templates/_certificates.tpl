{{/*
Sets $.certificates to the data of the two TLS Secrets: those in the cluster, or else a new pair.
It is kept there because every template must see the same pair. The authority's key is thrown away.
*/}}
{{- define "adapter.certificates" -}}
{{- if not (hasKey . "certificates") -}}
{{- $name := include "adapter.name" . -}}
{{- $pair := dict -}}
{{- range list "server" "client" -}}
{{- $secret := lookup "v1" "Secret" $.Release.Namespace (printf "%s-%s-tls" $name .) -}}
{{- $_ := set $pair . ($secret.data | default dict) -}}
{{- end -}}
{{- if not (and $pair.server $pair.client) -}}
{{- $host := include "adapter.host" . -}}
{{- $ca := genCA "autoscaler-adapter-ca" 3650 -}}
{{- $server := genSignedCert "autoscaler-adapter" nil (list $host) 3650 $ca -}}
{{- $client := genSignedCert "cluster-autoscaler" nil nil 3650 $ca -}}
{{- range $side, $made := dict "server" $server "client" $client -}}
{{- $_ := set $pair $side (dict "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) "ca.crt" (b64enc $ca.Cert)) -}}
{{- end -}}
{{- end -}}
{{- $_ := set . "certificates" $pair -}}
{{- end -}}
{{- end }}
