// Greedy generation from a folder that `exportslim export` wrote, on ExecuTorch's Module alone.
//
//   generate app/model.pte 20 504 6376 314
//
// It prints up to 20 token ids that follow the given ones. docs/devices.md says how to build it.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <set>
#include <string>
#include <vector>

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

using executorch::extension::make_tensor_ptr;
using executorch::extension::Module;
using executorch::runtime::Result;

template <typename T>
T checked(Result<T> result, const char* what) {
  if (!result.ok()) {
    std::cerr << "Cannot " << what << ": error 0x" << std::hex << static_cast<int>(result.error()) << "\n";
    std::exit(1);
  }
  return std::move(*result);
}

// Runs tokens that start at a position, and returns the likeliest one to follow them.
int64_t next_token(Module& module, std::vector<int64_t> tokens, int64_t start) {
  const int count = tokens.size();
  std::vector<int64_t> positions(count);
  std::iota(positions.begin(), positions.end(), start);
  auto ids = make_tensor_ptr({1, count}, std::move(tokens));
  auto at = make_tensor_ptr({count}, std::move(positions));
  const auto logits = checked(module.forward({ids, at}), "run the model")[0].toTensor();
  const float* first = logits.const_data_ptr<float>();
  return std::max_element(first, first + logits.numel()) - first;
}

int main(int argc, char** argv) {
  if (argc < 4) {
    std::cerr << "Usage: generate MODEL.pte COUNT TOKEN...\n";
    return 2;
  }
  Module module(argv[1]);
  const size_t chunk = checked(module.get("get_max_seq_len"), "load the model").toInt();
  const size_t context = checked(module.get("get_max_context_len"), "read the context").toInt();
  std::set<int64_t> ends;
  if (auto listed = module.execute("get_eos_ids"); listed.ok()) {
    for (const auto& end : *listed) ends.insert(end.toInt());
  }

  std::vector<int64_t> text;
  for (int index = 3; index < argc; ++index) text.push_back(std::stoll(argv[index]));
  const size_t longest = std::min(text.size() + std::stoul(argv[2]), context);

  // The prompt goes in chunks. From then on, each call takes the token that the last one chose.
  for (size_t seen = 0; text.size() < longest;) {
    const size_t stop = std::min(seen + chunk, text.size());
    const int64_t token = next_token(module, {text.begin() + seen, text.begin() + stop}, seen);
    if ((seen = stop) < text.size()) continue;
    text.push_back(token);
    std::cout << token << std::endl;
    if (ends.count(token)) break;
  }
}
