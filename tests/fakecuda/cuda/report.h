// Counters and complaints, and the two functions through which Python reads them.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#include "cuda/state.h"

namespace fake::cuda {

constexpr size_t kLongestComplaint = 600;

// The reports have a mutex of their own, since they are made both with and without the main one.
std::mutex report_mutex;
auto& counters = *new std::map<std::string, long>;
auto& problem_lines = *new std::string;
auto& reported_pairs = *new std::set<std::pair<std::string, std::string>>;

// Whether a race between these two ops is yet to be reported. A loop would repeat it without end.
bool is_new_pair(const char* later, const char* earlier) {
  Lock lock(report_mutex);
  return reported_pairs.emplace(later, earlier).second;
}

// Appends to the file FAKECUDA_LOG, for runners that swallow stderr.
void write_to_log(const std::string& line) {
  const char* path = getenv("FAKECUDA_LOG");
  FILE* log = path ? fopen(path, "a") : nullptr;
  if (!log) return;
  const char* test = getenv("PYTEST_CURRENT_TEST");
  fprintf(log, "%s [%s]\n", line.c_str(), test ? test : "");
  fclose(log);
}

// All counters, as JSON. The text lasts until this thread's next call.
extern "C" const char* fakecuda_counts() {
  thread_local std::string json;
  Lock lock(report_mutex);
  json = "{";
  for (auto& [name, number] : counters) {
    if (json.size() > 1) json += ",";
    json += "\"" + name + "\":" + std::to_string(number);
  }
  json += "}";
  return json.c_str();
}

// The problems since the last call, one on each line. A race that comes again is then new again.
extern "C" const char* fakecuda_take_problems() {
  thread_local std::string lines;
  Lock lock(report_mutex);
  lines = std::exchange(problem_lines, "");
  reported_pairs.clear();
  return lines.c_str();
}

}  // namespace fake::cuda

long fake::setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}

void fake::count(const char* name, long by) {
  static const bool traces = setting("FAKECUDA_TRACE", 0);
  if (traces) fprintf(stderr, "[fakecuda rank %ld] %s %ld\n", setting("RANK", -1), name, by);
  cuda::Lock lock(cuda::report_mutex);
  cuda::counters[name] += by;
}

void fake::complain(const char* word, const char* format, ...) {
  char text[cuda::kLongestComplaint];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  std::string line = std::string(word) + ": " + text;
  std::replace(line.begin(), line.end(), '\n', ' ');

  count(word);
  fprintf(stderr, "[fakecuda rank %ld] %s\n", setting("RANK", -1), line.c_str());
  cuda::write_to_log(line);
  if (strcmp(word, "note") == 0) return;
  cuda::Lock lock(cuda::report_mutex);
  cuda::problem_lines += line + "\n";
}
