// Continues a text: generate MODEL.fuse VOCABULARY.txt PROMPT
//
// Its tokenizer takes the longest piece that matches, from a file with a line for each token id,
// where \n stands for a new line. A real host gives `program.tokenizer()` to a library.
#include <fstream>
#include <fuseline/fuseline.hpp>
#include <iostream>

using Vocabulary = std::vector<std::string>;

Vocabulary read_vocabulary(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("Cannot read " + path);
  Vocabulary pieces;
  for (std::string line; std::getline(file, line);) {
    for (size_t at = 0; (at = line.find("\\n", at)) != std::string::npos;)
      line.replace(at, 2, "\n");
    pieces.push_back(line);
  }
  return pieces;
}

std::vector<int64_t> encode(const Vocabulary& pieces, std::string_view text) {
  std::vector<int64_t> ids;
  while (!text.empty()) {
    size_t best = 0, length = 0;
    for (size_t id = 0; id < pieces.size(); ++id) {
      if (pieces[id].size() <= length || !text.starts_with(pieces[id])) continue;
      best = id;
      length = pieces[id].size();
    }
    if (length == 0) throw std::runtime_error("No token starts '" + std::string(text) + "'.");
    ids.push_back(best);
    text.remove_prefix(length);
  }
  return ids;
}

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("Usage: generate MODEL.fuse VOCABULARY.txt PROMPT");
  const Vocabulary pieces = read_vocabulary(argv[2]);
  const std::vector<int64_t> prompt = encode(pieces, argv[3]);
  fuseline::Session session{fuseline::Program(argv[1])};

  std::cout << argv[3];
  session.generate(prompt, 48, [&](int64_t token) {
    std::cout << pieces.at(token) << std::flush;
    return true;
  });
  std::cout << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
