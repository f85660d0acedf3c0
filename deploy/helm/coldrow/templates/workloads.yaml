{{- include "coldrow.validate" . }}
{{- $v := .Values }}
{{- $name := include "coldrow.name" . }}
{{- /* `listed` servers know their place in a fixed list of replicas. */}}
{{- $workloads := list }}
{{- range until (int $v.shards) }}
{{- $workloads = append $workloads (dict "component" (printf "shard-%d" .) "own" $v.server "shard" . "listed" true) }}
{{- end }}
{{- if $v.shards }}
{{- $workloads = append $workloads (dict "component" "front" "own" $v.front) }}
{{- else }}
{{- /* With a log they need no list, so a new replica changes nothing for the others. */}}
{{- $listed := and $v.state.enabled (gt (int $v.replicas) 1) (not $v.updateLog.url) }}
{{- $workloads = append $workloads (dict "component" "server" "own" $v.server "listed" $listed) }}
{{- end }}

{{- range $workloads }}
{{- $_ := set . "root" $ }}
{{- $isFront := eq .component "front" }}
{{- $kind := $isFront | ternary "Deployment" "StatefulSet" }}
{{- $replicas := $isFront | ternary $v.front.replicas $v.replicas | int }}
{{- $scaling := .own.autoscaling }}
{{- $metadata := dict "name" (printf "%s-%s" $name .component) "labels" (include "coldrow.labels" $ | fromYaml) }}
---
apiVersion: apps/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
spec:
  {{- if not $scaling.enabled }}
  replicas: {{ $replicas }}
  {{- end }}
  minReadySeconds: {{ int $v.minReadySeconds }}
  selector:
    matchLabels:
      {{- include "coldrow.workloadSelector" . | nindent 6 }}
  template:
    {{- include "coldrow.pod" . | nindent 4 }}
  {{- if $isFront }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  {{- else }}
  serviceName: {{ $name }}-pods
  {{- /* The servers of a new cluster wait for one another before they are ready. */}}
  podManagementPolicy: Parallel
  {{- $claims := dict }}
  {{- if not $v.server.disk.volume }}{{ $_ := set $claims "models" $v.server.disk }}{{ end }}
  {{- if $v.state.enabled }}{{ $_ := set $claims "state" $v.state }}{{ end }}
  {{- with $claims }}
  volumeClaimTemplates:
    {{- range $claim, $own := . }}
    - metadata: {name: {{ $claim }}}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ toJson $own.size }}}}
        {{- with $own.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
    {{- end }}
  {{- end }}
  {{- end }}
{{- if and $v.disruptionBudget.enabled (or $scaling.enabled (gt $replicas 1)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{ toJson $metadata }}
spec:
  maxUnavailable: {{ toJson $v.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "coldrow.workloadSelector" . | nindent 6 }}
{{- end }}
{{- if $scaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{ toJson $metadata }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ $kind }}, name: {{ $metadata.name }}}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  metrics:
    {{- with $scaling.metrics }}{{ toYaml . | nindent 4 }}{{ else }}
    {{- /* The server's alone: a download in the sidecar is no reason to scale. */}}
    - type: ContainerResource
      containerResource:
        name: cpu
        container: server
        target: {type: Utilization, averageUtilization: {{ int $scaling.cpuPercent }}}
    {{- end }}
  {{- with $scaling.behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
