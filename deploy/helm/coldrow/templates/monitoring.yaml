{{- $name := include "coldrow.name" . }}
{{- $labels := include "coldrow.labels" . | fromYaml }}
{{- $own := .Values.monitoring }}
{{- if $own.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ dict "name" $name "labels" (merge dict $labels $own.serviceMonitor.labels) | toJson }}
spec:
  {{- /* The rules and the dashboard look for job="coldrow". */}}
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "coldrow.selector" . | nindent 6 }}
      app.kubernetes.io/component: pods
  endpoints:
    - {port: metrics, interval: {{ quote $own.serviceMonitor.interval }}}
{{- end }}
{{- if $own.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ dict "name" $name "labels" (merge dict $labels $own.rules.labels) | toJson }}
spec:
  {{- /* Each release's rules watch that release alone. */}}
  {{- $scope := printf "job=\"coldrow\", namespace=%q, service=\"%s-pods\"" .Release.Namespace $name }}
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"coldrow\"" $scope | nindent 2 }}
{{- end }}
{{- if $own.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ dict "name" (printf "%s-dashboard" $name) "labels" (merge dict $labels $own.dashboard.labels) | toJson }}
data:
  coldrow.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
