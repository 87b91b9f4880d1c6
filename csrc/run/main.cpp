// fuseline-run. It is a host like any other, and uses only the public interface.
#include <algorithm>
#include <charconv>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <optional>

#include "fuseline/fuseline.hpp"
#include "run/npy.h"
#include "run/outputs.h"

namespace {

constexpr const char* kUsage =
    R"(Usage: fuseline-run MODEL.fuse INPUT.npy... [--out DIR] [--repeat N] [--device NAME]
                    [--method NAME] [--seed N]

Runs a compiled program once, on one file for each of its input tensors.

  --out DIR      Writes the results there, as output0.npy and so on.
  --repeat N     Then times N more calls, and prints their p50 and p99.
  --device NAME  cuda, cuda:1, metal, cpu or auto, which is the default.
  --method NAME  Which to run, if the program has several and it is not forward.
  --seed N       Makes its random numbers repeatable.
)";

struct Misuse : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Options {
  std::vector<std::string> files;
  std::string out, method, device = "auto";
  int repeat = 0;
  std::optional<uint64_t> seed;
};

int read_count(const std::string& text) {
  int count = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr == end && count > 0) return count;
  throw Misuse("--repeat takes a positive number, not '" + text + "'.");
}

uint64_t read_seed(const std::string& text) {
  uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  if (error == std::errc() && end == text.data() + text.size()) return seed;
  throw Misuse("--seed takes a whole number from 0 to 2^64 - 1, not '" + text + "'.");
}

Options read_options(const std::vector<std::string>& words) {
  Options options;
  for (size_t at = 0; at < words.size(); ++at) {
    const std::string name = words[at].substr(0, words[at].find('='));
    const auto value = [&] {
      if (name != words[at]) return words[at].substr(name.size() + 1);
      if (++at == words.size()) throw Misuse(name + " needs a value.");
      return words[at];
    };
    if (name == "--out") {
      options.out = value();
    } else if (name == "--repeat") {
      options.repeat = read_count(value());
    } else if (name == "--seed") {
      options.seed = read_seed(value());
    } else if (name == "--device") {
      options.device = value();
    } else if (name == "--method") {
      options.method = value();
    } else if (name.starts_with('-')) {
      throw Misuse("There is no option " + name + ".");
    } else {
      options.files.push_back(words[at]);
    }
  }
  if (options.files.empty()) throw Misuse("Name a .fuse file.");
  if (options.out.empty() && options.repeat == 0) throw Misuse("Give --out, --repeat or both.");
  return options;
}

using Stream = std::unique_ptr<FILE, int (*)(FILE*)>;

npy::Array read_array(const std::string& path) try {
  const Stream file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) throw std::runtime_error(std::strerror(errno));
  std::string bytes;
  char chunk[65536];
  while (!std::feof(file.get())) {
    bytes.append(chunk, std::fread(chunk, 1, sizeof(chunk), file.get()));
    if (std::ferror(file.get())) throw std::runtime_error(std::strerror(errno));
  }
  return npy::parse(bytes);
} catch (const std::runtime_error& error) {
  throw std::runtime_error("Cannot read '" + path + "': " + error.what() + ".");
}

void write_arrays(const Options& options, const std::vector<npy::Array>& arrays) {
  const std::string& folder = options.out;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) throw std::runtime_error("Cannot make '" + folder + "': " + error.message() + ".");
  Outputs files;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const std::string path = folder + "/output" + std::to_string(i) + ".npy";
    refuse_to_overwrite(path, options.files);
    files.write(path, npy::format(arrays[i]));
  }
  files.commit();
}

std::vector<fuseline::Tensor> views(std::vector<npy::Array>& arrays) {
  std::vector<fuseline::Tensor> tensors(arrays.size());
  std::ranges::transform(arrays, tensors.begin(), &npy::Array::view);
  return tensors;
}

// The first `size` along an axis.
npy::Array cut(const npy::Array& whole, size_t axis, int64_t size) {
  std::vector<int64_t> shape = whole.shape;
  if (size < 0 || size > shape[axis]) {
    throw std::runtime_error("The program is malformed: a size is outside its output.");
  }
  shape[axis] = size;
  npy::Array part(whole.dtype, shape);
  if (part.data.empty()) return part;
  const auto outer = std::span(shape).first(axis);
  const size_t rows = std::accumulate(outer.begin(), outer.end(), int64_t{1}, std::multiplies());
  const size_t kept = part.data.size() / rows, stride = whole.data.size() / rows;
  for (size_t row = 0; row < rows; ++row) {
    std::copy_n(&whole.data[row * stride], kept, &part.data[row * kept]);
  }
  return part;
}

// Without the outputs that hold those sizes.
std::vector<npy::Array> at_real_sizes(std::vector<npy::Array> outputs,
                                      std::span<const fuseline_counted_axis> counted) {
  size_t results = outputs.size();
  for (const auto& [output, axis, size] : counted) {
    int64_t real = 0;
    std::memcpy(&real, outputs[size].data.data(), sizeof(real));
    outputs[output] = cut(outputs[output], axis, real);
    results = std::min(results, size);
  }
  while (outputs.size() > results) outputs.pop_back();
  return outputs;
}

void print_latency(int repeat, const std::string& device, const std::function<void()>& call) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> times(repeat);
  for (double& time : times) {
    const auto start = Clock::now();
    call();
    time = std::chrono::duration<double, std::milli>(Clock::now() - start).count();
  }
  std::ranges::sort(times);
  const auto percentile = [&](size_t rank) { return times[(times.size() * rank + 99) / 100 - 1]; };
  std::printf("p50 %.4f ms, p99 %.4f ms, over %d calls on %s\n", percentile(50), percentile(99),
              repeat, device.c_str());
}

void run(const Options& options) {
  std::vector<npy::Array> inputs, outputs;
  for (size_t i = 1; i < options.files.size(); ++i) inputs.push_back(read_array(options.files[i]));
  const std::vector<fuseline::Tensor> given = views(inputs);

  const fuseline::Program program(options.files[0], options.device);
  if (program.methods().empty()) {
    throw std::runtime_error("The program is a language model. Run it with fuseline generate.");
  }
  const bool has_one = options.method.empty() && program.methods().size() == 1;
  const size_t index =
      has_one ? 0 : program.method(options.method.empty() ? "forward" : options.method);
  const fuseline::Method& method = program.methods()[index];
  for (size_t i = 0; i < method.output_count; ++i) {
    outputs.emplace_back(method.outputs[i].dtype, program.output_shape(given, i, index));
  }
  const std::vector<fuseline::Tensor> results = views(outputs);

  fuseline::Session session(program);
  if (options.seed) session.seed(*options.seed);
  const auto call = [&] { session.run(given, results, nullptr, index); };
  call();
  if (!options.out.empty())
    write_arrays(options, at_real_sizes(outputs, program.counted_axes(index)));
  if (options.repeat > 0) print_latency(options.repeat, program.device(), call);
}

}  // namespace

int main(int argc, char** argv) try {
  std::signal(SIGXFSZ, SIG_IGN);  // So that a limit on a file's size is an error like a full disk.
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (std::ranges::count(words, "--help") + std::ranges::count(words, "-h") > 0) {
    std::fputs(kUsage, stdout);
  } else {
    run(read_options(words));
  }
} catch (const Misuse& error) {
  std::fprintf(stderr, "Error: %s\n\n%s", error.what(), kUsage);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "Error: %s\n", error.what());
  return 1;
}
