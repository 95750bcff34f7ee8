#include "parser.h"

#include <cctype>
#include <cstring>
#include <tuple>

#include "types.h"

namespace jax_flash::simulator {
namespace {

// Splits PTX into words, quoted strings and single punctuation characters, and drops comments.
class Tokenizer {
 public:
  explicit Tokenizer(std::string_view text) : rest_(text) { next(); }

  // Empty at the end of the text.
  std::string_view peek() const { return token_; }

  std::string_view next() {
    const std::string_view previous = token_;
    skip_whitespace();
    size_t size = std::min<size_t>(rest_.size(), 1);
    if (rest_.starts_with('"')) {
      size = rest_.find('"', 1) + 1;
    } else if (size && is_word_character(rest_[0])) {
      while (size < rest_.size() && (is_word_character(rest_[size]) || rest_.substr(size).starts_with("::")))
        size += rest_[size] == ':' ? 2 : 1;
    }
    token_ = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return previous;
  }

  bool accept(std::string_view token) { return token_ == token && (next(), true); }

  void expect(std::string_view token) {
    if (!accept(token)) fail("cannot parse PTX: expected '", token, "' but found '", token_, "'");
  }

  // Skips the current token and the rest of its line.
  void skip_line() {
    rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    next();
  }

 private:
  static bool is_word_character(char c) {
    return std::isalnum(c) || c == '_' || c == '.' || c == '%' || c == '$';
  }

  void skip_whitespace() {
    while (!rest_.empty() && (std::isspace(rest_[0]) || rest_.starts_with("//")))
      rest_.remove_prefix(rest_[0] == '/' ? std::min(rest_.find('\n'), rest_.size()) : 1);
  }

  std::string_view rest_, token_;
};

class Parser {
 public:
  explicit Parser(std::string_view text) : tokens_(text) {}

  std::unique_ptr<Module> parse_module() {
    while (!tokens_.peek().empty()) {
      const std::string_view token = tokens_.peek();
      if (token == ".version" || token == ".target" || token == ".address_size") {
        tokens_.skip_line();
      } else if (token == ".visible" || token == ".extern" || token == ".weak") {
        tokens_.next();
      } else if (token == ".global" || token == ".const" || token == ".shared") {
        parse_variable(), tokens_.expect(";");
      } else if (tokens_.accept(".entry")) {
        parse_entry();
      } else if (tokens_.accept(".file")) {
        std::string& name = module_->files[parse_number()];
        name = tokens_.peek().substr(1, tokens_.peek().size() - 2);
        tokens_.skip_line();
      } else if (tokens_.accept(".section")) {  // debug information
        while (tokens_.next() != "}") {
        }
      } else {
        fail("unsupported PTX directive ", token);
      }
    }
    return std::move(module_);
  }

 private:
  bool is_at_number() const { return tokens_.peek() == "-" || std::isdigit(tokens_.peek()[0]); }

  // An integer, or the bits of a float in the form 0f3F800000 or 0d3FF0000000000000.
  uint64_t parse_number() {
    if (tokens_.accept("-")) return -parse_number();
    const std::string text(tokens_.next());
    const bool is_float = text.starts_with("0f") || text.starts_with("0d");
    char* end;
    const uint64_t value = std::strtoull(text.c_str() + 2 * is_float, &end, is_float ? 16 : 0);
    if (*end && std::strcmp(end, "U")) fail("cannot parse the number '", text, "'");
    return value;
  }

  Type parse_type() {
    const std::string_view token = tokens_.next();
    if (const auto type = find_type(token.substr(1))) return *type;
    fail("unsupported PTX type ", token);
  }

  // For example `.global .align 4 .b8 name[8] = {1, 2}`, or `.param .u64 .ptr .global .align 1 name`.
  void parse_variable() {
    Variable variable{.space = std::string(tokens_.next().substr(1)), .alignment = 1};
    if (tokens_.accept(".align")) variable.alignment = parse_number();
    const uint64_t element_bytes = parse_type().get_bytes();
    variable.alignment = std::max(variable.alignment, element_bytes);
    while (tokens_.peek().starts_with('.') || is_at_number())
      tokens_.next();  // attributes of a pointer's target
    variable.name = tokens_.next();
    uint64_t element_count = 1;
    if (tokens_.accept("[")) element_count = is_at_number() ? parse_number() : 0, tokens_.expect("]");
    variable.contents.resize(element_count * element_bytes);
    if (tokens_.accept("=")) {
      const Operand initializer = parse_operand();
      const auto values =
          initializer.kind == Operand::Kind::kList ? initializer.elements : std::vector{initializer};
      for (size_t i = 0; i < values.size(); ++i)
        std::memcpy(&variable.contents.at(i * element_bytes), &values[i].value, element_bytes);
    }
    module_->variables.push_back(std::move(variable));
  }

  void parse_entry() {
    if (!module_->scopes.empty()) fail("a PTX module must have only one kernel");
    tokens_.next(), tokens_.expect("(");
    while (!tokens_.accept(")")) parse_variable(), tokens_.accept(",");
    while (!tokens_.accept("{")) tokens_.next();  // launch bounds
    parse_scope(-1);
  }

  void parse_scope(int parent_index) {
    const int index = module_->scopes.size();
    module_->scopes.push_back({parent_index});
    while (!tokens_.accept("}")) {
      if (tokens_.accept("{")) {
        parse_scope(index);
      } else if (tokens_.accept(".reg")) {
        parse_registers(module_->scopes[index]);
      } else if (tokens_.accept(".loc")) {
        parse_location();
      } else if (tokens_.peek() == ".pragma") {
        while (tokens_.next() != ";") {
        }
      } else if (tokens_.peek() == ".local") {
        parse_variable();
      } else if (!tokens_.accept(";")) {
        parse_statement(index);
      }
    }
  }

  void parse_registers(Scope& scope) {
    const Type type = parse_type();
    do {
      scope.register_bits[std::string(tokens_.next())] = type.bits * type.element_count;
      if (tokens_.accept("<")) parse_number(), tokens_.expect(">");
    } while (tokens_.accept(","));
  }

  // `file line column`, optionally followed by `, function_name label, inlined_at file line column`.
  void parse_location() {
    const Position position = parse_position();
    const SourceLocation* caller = nullptr;
    if (tokens_.accept(",")) {
      while (tokens_.next() != "inlined_at") {
      }
      caller = latest_locations_[parse_position()];
    }
    const auto [file_index, line, column] = position;
    location_ = latest_locations_[position] =
        &module_->locations.emplace_back(&module_->files[file_index], line, caller);
  }

  using Position = std::array<int, 3>;
  Position parse_position() { return {int(parse_number()), int(parse_number()), int(parse_number())}; }

  void parse_statement(int scope_index) {
    Statement statement{.scope_index = scope_index, .location = location_};
    if (tokens_.accept("@")) statement.guard = parse_operand();
    statement.opcode = tokens_.next();
    if (statement.opcode.empty()) fail("cannot parse PTX: the kernel's body does not end");
    if (tokens_.accept(":")) {
      module_->scopes[scope_index].labels[statement.opcode] = module_->statements.size();
      return;
    }
    while (!tokens_.accept(";")) statement.operands.push_back(parse_operand()), tokens_.accept(",");
    module_->statements.push_back(std::move(statement));
  }

  Operand parse_operand() {
    using enum Operand::Kind;
    if (is_at_number()) return {.kind = kNumber, .value = parse_number()};
    Operand operand;
    if (tokens_.accept("{")) {
      operand.kind = kList;
      while (!tokens_.accept("}")) operand.elements.push_back(parse_operand()), tokens_.accept(",");
    } else if (tokens_.accept("[")) {
      operand = parse_operand();
      operand.kind = kAddress;
      if (tokens_.accept(",")) operand.elements = parse_operand().elements;
      tokens_.expect("]");
    } else {
      operand.is_negated = tokens_.accept("!");
      if (!std::isalpha(tokens_.peek()[0]) && !std::strchr("%$_", tokens_.peek()[0]))
        fail("cannot parse PTX: expected an operand but found '", tokens_.peek(), "'");
      operand.name = tokens_.next();
      if (tokens_.accept("+")) operand.value = parse_number();
      if (tokens_.accept("|")) return {.kind = kList, .elements = {operand, parse_operand()}};
    }
    return operand;
  }

  Tokenizer tokens_;
  std::unique_ptr<Module> module_ = std::make_unique<Module>();
  std::map<Position, const SourceLocation*> latest_locations_;
  const SourceLocation* location_ = nullptr;
};

}  // namespace

std::unique_ptr<Module> parse_ptx(std::string_view text) { return Parser(text).parse_module(); }

}  // namespace jax_flash::simulator
