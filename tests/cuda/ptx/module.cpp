#include "ptx/module.h"

#include <algorithm>
#include <cstring>

namespace emulator {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) { take(); }

  void read(Module& module) {
    while (!token_.empty()) {
      if (accept(".version") || accept(".address_size")) {
        take();
      } else if (accept(".target")) {
        module.target = std::stoi(take().substr(3));
      } else {
        const bool external = accept(".extern");
        if (!accept(".visible")) accept(".weak");
        if (token_ == ".entry" || token_ == ".func") {
          function(module);
          continue;
        }
        Variable found = variable();
        found.external = external;
        module.variables[found.name] = found;
        expect(";");
      }
    }
  }

 private:
  void skip_space() {
    while (at_ < text_.size()) {
      const std::string_view rest = text_.substr(at_);
      if (rest.starts_with("//")) {
        at_ = std::min(text_.find('\n', at_), text_.size());
      } else if (std::isspace(rest[0])) {
        line_ += text_[at_++] == '\n';
      } else {
        return;
      }
    }
  }

  std::string take() {
    std::string taken(token_);
    skip_space();
    start_ = at_;
    while (at_ < text_.size()) {
      if (text_.substr(at_).starts_with("::")) at_ += 2;
      if (!std::isalnum(text_[at_]) && !std::strchr("_$%.", text_[at_])) break;
      ++at_;
    }
    if (at_ == start_ && at_ < text_.size()) ++at_;
    if (taken.empty() && at_ == start_) fail("the PTX ends early");
    token_ = text_.substr(start_, at_ - start_);
    return taken;
  }

  bool accept(std::string_view token) { return token_ == token && (take(), true); }

  void expect(std::string_view token) {
    if (!accept(token)) fail("PTX line ", line_, ": expected `", token, "`, not `", token_, "`");
  }

  std::string word() { return accept("-") ? "-" + take() : take(); }

  std::vector<std::string> words(std::string_view close) {
    std::vector<std::string> found;
    for (; !accept(close); accept(",")) found.push_back(word());
    return found;
  }

  Variable variable() {
    Variable v{.space = take()};
    while (token_.starts_with('.')) {
      const std::string part = take();
      if (part == ".align") {
        const uint32_t alignment = literal(take());
        if (v.element == 0) v.alignment = alignment;  // After the type, it is a pointee's.
      } else if (part == ".pred" || part == ".f16x2" || part == ".bf16x2") {
        v.element = 4;
        v.is_predicate = part == ".pred";
      } else if (std::strchr("busf", part[1]) && std::isdigit(part[2])) {
        v.element = std::stoi(part.substr(2)) / 8;
      } else if (part != ".ptr" && part != ".global") {
        fail("PTX line ", line_, ": the emulator does not know `", part, "` in a declaration");
      }
    }
    if (v.element == 0) fail("PTX line ", line_, ": the emulator does not know `", v.space, "`");
    v.alignment = std::max(v.alignment, v.element);
    v.name = take();
    if (accept("<")) v.numbered = literal(words(">").at(0));
    while (accept("[")) {
      const auto size = words("]");
      v.count *= size.empty() ? 0 : literal(size[0]);
    }
    if (accept("=")) v.values = accept("{") ? words("}") : std::vector{word()};
    return v;
  }

  std::vector<Variable> parameters() {
    std::vector<Variable> found;
    if (!accept("(")) return found;
    for (; !accept(")"); accept(",")) found.push_back(variable());
    return found;
  }

  void function(Module& module) {
    Function f{.is_kernel = take() == ".entry", .results = parameters()};
    const std::string name = take();
    f.parameters = parameters();
    while (token_.starts_with('.')) {
      Dim& size = f.directives[take()];
      for (uint32_t* axis : {&size.x, &size.y, &size.z}) {
        if (std::isdigit(token_[0])) *axis = literal(take());
        accept(",");
      }
    }
    if (accept(";")) return;
    expect("{");
    for (int depth = 1;;) {
      depth += (token_ == "{") - (token_ == "}");
      if (depth == 0) break;
      statement(f.body);
    }
    take();
    module.functions[name] = std::move(f);
  }

  void statement(std::vector<Statement>& body) {
    if (accept("{")) return body.push_back({Statement::Open});
    if (accept("}")) return body.push_back({Statement::Close});
    if (accept(".pragma")) return void(words(";"));
    if (token_.starts_with('.')) {
      body.push_back({.kind = Statement::Declaration, .variable = variable()});
      while (accept(",")) {
        body.push_back(Statement(body.back()));
        body.back().variable.name = take();
      }
      return expect(";");
    }
    const size_t start = start_, line = line_;
    Statement s{Statement::Operation};
    if (accept("@")) {
      s.negated = accept("!");
      s.guard = take();
    }
    s.name = take();
    if (accept(":")) return body.push_back({Statement::Label, s.name});
    for (; token_ != ";"; accept(",")) s.arguments.push_back(argument());
    s.text = concat("`", brief(text_.substr(start, start_ - start)), "` (PTX line ", line, ")");
    take();
    body.push_back(std::move(s));
  }

  Argument argument() {
    if (accept("{")) {
      const Argument list{Argument::List, words("}")};
      accept("]");
      return list;
    }
    if (accept("(")) return {Argument::List, words(")")};
    Argument a{.kind = accept("[") ? Argument::Address : Argument::Plain, .negated = accept("!")};
    a.names = {word()};
    if (accept("|")) a.names.push_back(word());
    if (a.kind == Argument::Address) {
      if (accept("+")) a.offset = literal(word());
      if (!accept(",")) expect("]");  // or else coordinates follow, as a list of their own
    }
    return a;
  }

  static std::string brief(std::string_view text) {
    std::string result;
    for (const char c : text) {
      if (result.size() == 120) return result + "...";
      if (!std::isspace(c)) result += c;
      if (std::isspace(c) && !result.ends_with(' ')) result += ' ';
    }
    return result;
  }

  std::string_view text_, token_;
  size_t at_ = 0, start_ = 0, line_ = 1;
};

}  // namespace

Module::Module(std::string_view text) { Parser(text).read(*this); }

uint64_t literal(const std::string& text) {
  const bool is_float = text.size() > 2 && text[0] == '0' && std::strchr("fFdD", text[1]);
  char* end = nullptr;
  const uint64_t bits = std::strtoull(text.c_str() + 2 * is_float, &end, is_float ? 16 : 0);
  if (*end && std::string_view(end) != "U") fail("`", text, "` is no known name or literal");
  return bits;
}

}  // namespace emulator
