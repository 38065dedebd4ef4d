-- Posts the file named after `--`, and ends with one line: answers, failures, microseconds, median microseconds.
local threads = {}
refused = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  wrk.method = "POST"
  wrk.body = io.open(args[1], "rb"):read("*a")
end

function response(status)
  if status ~= 200 then refused = refused + 1 end
end

function done(summary, latency)
  local errors = summary.errors
  local failures = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do failures = failures + thread:get("refused") end
  print(summary.requests, failures, summary.duration, latency:percentile(50))
end
