// Prints the text of a recording: transcribe WHISPER.fuse TOKENS.txt SOUND.wav
//
// examples/whisper.py writes the first two. Its program takes samples, and makes the log-mel
// spectrogram itself. This host cuts a longer recording every 30 s, even within a word.
#include <algorithm>
#include <fstream>
#include <fuseline/fuseline.hpp>
#include <iostream>

constexpr int64_t kRate = 16'000, kWindow = 30 * kRate;
constexpr int64_t kMostTokens = 440;  // With its prompt, Whisper has 448 positions.

// A line for each token id, with its bytes in hex.
std::vector<std::string> read_tokens(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("Cannot read " + path);
  std::vector<std::string> tokens;
  for (std::string line; std::getline(file, line);) {
    std::string& bytes = tokens.emplace_back();
    for (size_t at = 0; at + 1 < line.size(); at += 2) {
      bytes += static_cast<char>(std::stoi(line.substr(at, 2), nullptr, 16));
    }
  }
  return tokens;
}

uint32_t little_endian(std::string_view bytes) {
  uint32_t value = 0;
  for (size_t n = bytes.size(); n-- > 0;) value = value << 8 | static_cast<uint8_t>(bytes[n]);
  return value;
}

// The mean of the channels, from -1 to 1.
std::vector<float> read_wav(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("Cannot read " + path);
  const std::string whole(std::istreambuf_iterator<char>(file), {});
  std::string_view rest = whole, format, data;
  if (rest.size() < 12 || !rest.starts_with("RIFF") || rest.substr(8, 4) != "WAVE") {
    throw std::runtime_error(path + " is not a WAV file.");
  }
  for (rest.remove_prefix(12); rest.size() >= 8;) {
    const std::string_view chunk = rest.substr(8, little_endian(rest.substr(4, 4)));
    if (rest.starts_with("fmt ")) format = chunk;
    if (rest.starts_with("data")) data = chunk;
    rest.remove_prefix(std::min(8 + chunk.size() + chunk.size() % 2, rest.size()));
  }
  const auto field = [&](size_t at, size_t size) { return little_endian(format.substr(at, size)); };
  if (format.size() < 16 || field(0, 2) != 1 || field(2, 2) == 0 || field(4, 4) != kRate ||
      field(14, 2) != 16) {
    throw std::runtime_error(path + " must have 16-bit PCM samples at 16 kHz.");
  }
  const size_t channels = field(2, 2);
  std::vector<float> samples(data.size() / 2 / channels);
  if (samples.empty()) throw std::runtime_error(path + " has no samples.");
  for (size_t n = 0; n < samples.size() * channels; ++n) {
    const auto sample = static_cast<int16_t>(little_endian(data.substr(2 * n, 2)));
    samples[n / channels] += sample / 32768.0f / channels;
  }
  return samples;
}

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("Usage: transcribe WHISPER.fuse TOKENS.txt SOUND.wav");
  const std::vector<std::string> tokens = read_tokens(argv[2]);
  std::vector<float> samples = read_wav(argv[3]);
  samples.resize((samples.size() + kWindow - 1) / kWindow * kWindow);  // Silence fills the last.
  fuseline::Session session{fuseline::Program(argv[1])};

  const int64_t shape[] = {1, kWindow};
  for (size_t start = 0; start < samples.size(); start += kWindow) {
    const fuseline_input inputs[] = {{"audio", fuseline::tensor(&samples[start], shape)}};
    // With no prompt, the model detects the language and begins its reply by itself.
    session.generate_from(inputs, {}, kMostTokens, [&](int64_t token) {
      std::cout << tokens.at(token) << std::flush;
      return true;
    });
  }
  std::cout << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
