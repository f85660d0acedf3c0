{{- $name := include "coldrow.name" . }}
{{- $labels := include "coldrow.labels" . | fromYaml }}
{{- $all := include "coldrow.selector" . | fromYaml }}
{{- if not .Values.serviceAccount.name }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ dict "name" $name "labels" $labels "annotations" .Values.serviceAccount.annotations | toJson }}
automountServiceAccountToken: false
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ dict "name" $name "labels" $labels | toJson }}
spec:
  podSelector: {matchLabels: {{ toJson $all }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: health}]
    - ports: [{port: grpc}]
      from:
        - podSelector: {matchLabels: {{ toJson $all }}}
        - podSelector: {matchLabels: {{ set (deepCopy $all) "app.kubernetes.io/name" "coldrow-test" | toJson }}}
    {{- /* An empty `from` would let everyone in. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: metrics}]
      from: {{ toJson . }}
    {{- end }}
{{- with .Values.networkPolicy.clients }}
---
# Clients reach the fronts, and never the shard servers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ dict "name" (printf "%s-clients" $name) "labels" $labels | toJson }}
spec:
  podSelector: {matchLabels: {{ set (deepCopy $all) "app.kubernetes.io/component" (include "coldrow.entry" $) | toJson }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}{{ if $.Values.ports.http }}, {port: http}{{ end }}]
      from: {{ toJson . }}
{{- end }}
{{- end }}
