# Compiles one of vLLM's three x86 libraries, with the sources and flags of its CMake files.
# Those fetch and compile all of oneDNN, and then all three. build.sh sets the variables.

AVX512 := -mavx512f -mavx512vl -mavx512bw -mavx512dq
FLAGS_C_AVX2 := -mavx2
FLAGS_C_AVX512 := $(AVX512)
FLAGS_C := $(AVX512) -mamx-bf16 -mamx-tile -mavx512bf16 -mavx512vnni -DCPU_CAPABILITY_AMXBF16
LISTS_C_AVX2 := AVX2
LISTS_C_AVX512 := AVX512
LISTS_C := AVX512 SGL

listed = $(shell sed -n '/set(VLLM_EXT_SRC_$(1)$$/,/)/p' cmake/cpu_extension.cmake | grep -o 'csrc/.*\.cpp')
# The last two serve the runner that needs no Triton.
SOURCES := $(foreach list,$(LISTS$(LIBRARY)),$(call listed,$(list))) \
	csrc/cpu/dnnl_helper.cpp csrc/cpu/block_table.cpp csrc/cpu/input_batch.cpp
FLAGS := -std=gnu++20 -O3 -DNDEBUG -w -fPIC -fopenmp -mf16c $(FLAGS$(LIBRARY)) \
	-DVLLM_CPU_EXTENSION -DVLLM_STANDALONE_CPU_MRV2 -DTORCH_EXTENSION_NAME=$(LIBRARY) -DPy_LIMITED_API=3 \
	-I$(RIG) -Icsrc -Ionednn/include -isystem $(PYTHON_INCLUDE) \
	-isystem $(TORCH)/include -isystem $(TORCH)/include/torch/csrc/api/include

.SECONDARY:

# Each file gets its name only when it is whole, so an interrupted build can go on.
$(LIBRARY).abi3.so: $(SOURCES:.cpp=.o)
	$(CXX) -shared -s -fopenmp -o $@.part $^ -L$(TORCH)/lib -ltorch -ltorch_cpu -lc10 -lnuma \
		onednn/lib/libdnnl.so -Wl,-rpath,'$$ORIGIN/libs'
	mv $@.part $@

%.o: %.cpp torch.h.gch
	$(CXX) $(FLAGS) -include torch.h -c $< -o $@.part
	mv $@.part $@

torch.h.gch:
	echo '#include <torch/all.h>' > torch.h
	$(CXX) $(FLAGS) -x c++-header torch.h -o $@.part
	mv $@.part $@
