// The last minute of /metrics, and the rates and latencies that follow from them.

const WINDOW_S = 60;
const SAMPLE = /^(torchless_\w+)(?:\{(.*)\})? (\S+)/;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

let samples = [];
let readings = [];

export function record(text) {
  samples = text.split("\n").flatMap(parseLine);
  const reading = { time: performance.now() / 1000, modules: bucketsByModule() };
  readings = [...readings.filter(({ time }) => time >= reading.time - WINDOW_S), reading];
}

/** The latest value, summed over its labels. */
export function latest(name) {
  return samples.reduce((total, sample) => total + (sample.name === name ? sample.value : 0), 0);
}

/**
 * The calls of one module, or of all: `{ total, rate, median, slowest, points }`. `slowest` is the 99th percentile.
 * Each point has the last three for the time between two readings, and `x` from 0 to 1 across the window.
 */
export function traffic(label) {
  const counts = readings.map(({ modules }) => modules.get(label) ?? new Map());
  const whole = new Map();
  const points = readings.slice(1).map(({ time }, index) => {
    const added = difference(counts[index + 1], counts[index]);
    for (const [bound, calls] of added) addTo(whole, bound, calls);
    const rate = (added.get(Infinity) ?? 0) / (time - readings[index].time);
    return { x: 1 - (readings.at(-1).time - time) / WINDOW_S, rate, ...latencies(added) };
  });
  return { total: counts.at(-1)?.get(Infinity) ?? 0, rate: points.at(-1)?.rate, ...latencies(whole), points };
}

function parseLine(line) {
  const [, name, pairs = "", value] = line.match(SAMPLE) ?? [];
  const unescaped = (text) => text.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));
  const labels = Object.fromEntries([...pairs.matchAll(LABEL)].map(([, key, text]) => [key, unescaped(text)]));
  return name ? [{ name, labels, value: Number(value) }] : [];
}

const addTo = (buckets, bound, calls) => buckets.set(bound, (buckets.get(bound) ?? 0) + calls);

/** For each module, and under `undefined` for all of them, how many calls took at most each bound. */
function bucketsByModule() {
  const modules = new Map();
  for (const { labels, value } of samples.filter(({ name }) => name === "torchless_call_seconds_bucket")) {
    for (const label of [labels.module, undefined]) {
      if (!modules.has(label)) modules.set(label, new Map());
      addTo(modules.get(label), labels.le === "+Inf" ? Infinity : Number(labels.le), value);
    }
  }
  return modules;
}

/** Counts fall when a module is unloaded or the server restarts, and then say nothing of that interval. */
function difference(after, before) {
  const added = [...after].map(([bound, calls]) => [bound, calls - (before.get(bound) ?? 0)]);
  return new Map(added.some(([, calls]) => calls < 0) ? [] : added);
}

const latencies = (buckets) => ({ median: quantile(buckets, 0.5), slowest: quantile(buckets, 0.99) });

/** It interpolates within a bucket, as Prometheus does. */
function quantile(buckets, fraction) {
  const rank = fraction * buckets.get(Infinity);
  if (!rank) return undefined;
  let [low, below] = [0, 0];
  for (const [high, calls] of [...buckets].sort(([a], [b]) => a - b)) {
    if (calls >= rank) return high === Infinity ? low : low + ((high - low) * (rank - below)) / (calls - below);
    [low, below] = [high, calls];
  }
}
