// Embeddings and reranking.

import * as api from "../../api.js";
import { el, ranking, stacked, textBox } from "../../dom.js";
import { plural } from "../../format.js";

const DOCUMENTS = [
  "The ferry leaves the harbour at seven.",
  "A frozen loaf stays good for three months.",
  "Bread rises faster in a warm kitchen.",
];

export function likeness(module) {
  const first = textBox("How long does bread keep in the freezer?");
  const second = textBox(DOCUMENTS[1]);
  return {
    verb: "Compare",
    fields: [stacked("First text", first), stacked("Second text", second)],
    request: () => ({
      path: api.route(module, "v1", "embeddings"),
      json: { model: module.handle, input: [first.value, second.value] },
    }),
    view({ data: [a, b], usage }) {
      const similarity = cosine(a.embedding, b.embedding);
      const source = `From two vectors of ${plural(a.embedding.length, "number")}, and ${usage.total_tokens} tokens.`;
      return [
        el("dl.figure", el("dt", "Cosine similarity"), el("dd", similarity.toFixed(3))),
        el("p.hint", `The same text twice gives 1, and the less alike they are the lower it is. ${source}`),
      ];
    },
  };
}

function cosine(a, b) {
  const dot = (left, right) => left.reduce((total, value, index) => total + value * right[index], 0);
  return dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
}

export function reranking(module) {
  const query = textBox("How long does bread keep in the freezer?", 1);
  const documents = textBox(DOCUMENTS.join("\n"), 6);
  const lines = () => documents.value.split("\n").filter((line) => line.trim());
  return {
    verb: "Rank",
    fields: [stacked("Query", query), stacked("Documents, one on each line", documents)],
    request: () => ({
      path: api.route(module, "v2", "rerank"),
      json: { model: module.handle, query: query.value, documents: lines() },
    }),
    view({ results }, { json }) {
      const row = ({ index, relevance_score: score }) => ({
        name: json.documents[index],
        text: score.toFixed(4),
        share: score,
      });
      return el("div.prose", ranking(results.map(row)));
    },
  };
}
