{{- $v := .Values }}
{{- $name := include "coldrow.name" . }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  labels:
    {{- /* Under another name, so that no Service takes it for a server. */}}
    app.kubernetes.io/name: coldrow-test
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "coldrow.podBasics" . | nindent 2 }}
  restartPolicy: Never
  containers:
    {{- /* A second of requests to each named model. Without names, the server's list of models. */}}
    {{- range $number, $model := keys ($v.models | default dict) | sortAlpha | default (list "") }}
    - name: test-{{ $number }}
      {{- include "coldrow.container" $ | nindent 6 }}
      args:
        {{- if $model }}
        - loadtest
        - {{ printf "--model=%s" $model | quote }}
        - --concurrency=1
        - --warm-up=0
        - --duration=1
        {{- else }}
        - models
        - list
        {{- end }}
        - --target={{ $name }}.{{ include "coldrow.domain" $ }}:{{ int $v.ports.grpc }}
        {{- if $v.tls.secret }}
        - --tls-ca=/secrets/tls/{{ $v.tls.caKey | default "tls.crt" }}
        {{- end }}
        {{- if $v.tls.clientCertificates }}
        - --tls-cert=/secrets/tls/tls.crt
        - --tls-key=/secrets/tls/tls.key
        {{- end }}
        {{- if $v.tokens.readKey }}
        - --token-file=/secrets/tokens/{{ $v.tokens.readKey }}
        {{- end }}
      resources: {{ toJson $v.sync.resources }}
      volumeMounts:
        {{- include "coldrow.secretMounts" $ | nindent 8 }}
    {{- end }}
  volumes:
    {{- include "coldrow.secretVolumes" . | nindent 4 }}
