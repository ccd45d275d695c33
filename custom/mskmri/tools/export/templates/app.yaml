application:
  title: {{ model.description.name | tojson }}
  version: {{ model.description.version | tojson }}
  input-formats: [file]
  output-formats: [file]
resources:
  cpu: 2
  gpu: 0
  memory: 4Gi
