# The folder holds digits.pt2. A file's stem is its model's name, so this answers at /v2/models/digits/infer.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: digits
spec:
  predictor:
    model:
      modelFormat: {name: torchless}
      runtime: torchless
      protocolVersion: v2
      storageUri: pvc://torchless-models/digits
