// What to do next about a load that the server refused.

const BY_MESSAGE = [
  [/holds several models/, "Type one of its names under “Model name” on the overview, and try again."],
  [/there is no model/, "Correct or empty “Model name” on the overview, and try again."],
  [/delegate/, "Export it again with XnnpackPartitioner, or with no partitioner."],
];
const BY_CODE = {
  InvalidExternalData: "Drop the data file on this page. The program is kept, so you need not drop it again.",
  OperatorMissing: "Start the server with a --plugin that defines the operator, or export the model without it.",
  InvalidProgram: "Drop a whole, exported program. “torchless export” makes one of a Hugging Face model.",
  VerificationFailed: "Run “torchless verify” on the file to see which outputs differ.",
  RequestTooLarge: "Raise the server's --max-upload-mb, or start it with the file's path.",
  MemoryAllocationFailed: "Unload another module, or raise the server's --memory-budget-mb.",
};
const BY_STATUS = {
  413: "A proxy in front of the server limits the size of requests. Raise its limit.",
  422: "Change the export as the message says, and drop the new file. “torchless inspect” checks one without a server.",
  500: "The server's log has the details.",
  503: "Try again in a moment.",
};

export function adviceOn({ message, code, status }) {
  return BY_MESSAGE.find(([pattern]) => status && pattern.test(message))?.[1] ?? BY_CODE[code] ?? BY_STATUS[status];
}
