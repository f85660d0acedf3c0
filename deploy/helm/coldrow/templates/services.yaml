{{- $name := include "coldrow.name" . }}
{{- /* One address for clients, and the ready pods' own addresses for clients that balance. */}}
{{- range $headless := list false true }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}{{ if $headless }}-headless{{ end }}
  labels:
    {{- include "coldrow.labels" $ | nindent 4 }}
  {{- if not $headless }}
  annotations: {{ toJson $.Values.service.annotations }}
  {{- end }}
spec:
  {{- if $headless }}
  clusterIP: None
  {{- else }}
  type: {{ $.Values.service.type }}
  {{- end }}
  selector:
    {{- include "coldrow.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ include "coldrow.entry" $ }}
  ports:
    - {name: grpc, port: {{ int $.Values.ports.grpc }}, targetPort: grpc}
    {{- with $.Values.ports.http }}
    - {name: {{ if $.Values.tls.secret }}https{{ else }}http{{ end }}, port: {{ int . }}, targetPort: http}
    {{- end }}
{{- end }}
---
# Every pod, ready or not: the servers find each other through it, and Prometheus finds them all.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-pods
  labels:
    {{- include "coldrow.labels" . | nindent 4 }}
    app.kubernetes.io/component: pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "coldrow.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int .Values.ports.grpc }}, targetPort: grpc}
    - {name: metrics, port: {{ int .Values.ports.metrics }}, targetPort: metrics}
