# The engine's C tests. Each program takes FIRST_SEED and SEEDS, so that a failure can be run again.

ROOT := ../..
ENGINE ?= $(ROOT)/ffi/engine
BUILD ?= $(ROOT)/build/engine-tests
SEED ?= 1

WARNINGS := -Wall -Wextra -Werror
FLAGS := -std=gnu11 -D_GNU_SOURCE -ffp-contract=off -fno-math-errno -fno-trapping-math \
	-U_FORTIFY_SOURCE -I$(ENGINE) $(WARNINGS)
FLAGS_asan := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
FLAGS_tsan := -O1 -g1 -fsanitize=thread
FLAGS_fast := -O2 -g1
export ASAN_OPTIONS := abort_on_error=1:quarantine_size_mb=16:max_allocation_size_mb=1100:allocator_may_return_null=1
export UBSAN_OPTIONS := abort_on_error=1:print_stacktrace=1
export TSAN_OPTIONS := abort_on_error=1:halt_on_error=1
export PMEM2_FORCE_GRANULARITY := CACHE_LINE

ENGINE_SOURCES := $(wildcard $(ENGINE)/*.c)
HEADERS := $(wildcard $(ENGINE)/*.h $(ENGINE)/*.inc)
SUPPORT := $(filter-out test_%,$(wildcard *.c))
WRAPPED := $(shell grep -o '__wrap_[a-z_]*' system.c | sed 's/__wrap_/--wrap=/')
# Older ThreadSanitizers cannot start in a widely randomised address space.
TSAN := $(shell setarch -R true 2>/dev/null && echo setarch -R)

.PHONY: test soak warnings
.SECONDARY:

# Of the fault seeds, 4 fails in the middle of a compaction, 8 reuses files and 9 creates a store.
test: $(addprefix $(BUILD)/asan/test_,power_loss faults fuzz threads) $(BUILD)/tsan/test_threads
	$(BUILD)/asan/test_power_loss $(SEED) 2
	$(BUILD)/asan/test_faults 4 1
	$(BUILD)/asan/test_faults 8 2
	$(BUILD)/asan/test_fuzz $(SEED) 1000
	$(BUILD)/asan/test_threads $(SEED) 1
	$(TSAN) $(BUILD)/tsan/test_threads $(SEED) 1

soak: $(addprefix $(BUILD)/fast/test_,power_loss faults) $(addprefix $(BUILD)/asan/test_,faults fuzz threads) \
		$(addprefix $(BUILD)/tsan/test_,faults threads)
	$(BUILD)/fast/test_power_loss $(SEED) 30
	$(BUILD)/fast/test_faults $(SEED) 12
	$(BUILD)/asan/test_faults $(SEED) 3
	$(BUILD)/asan/test_fuzz $(SEED) 10000
	$(BUILD)/asan/test_threads $(SEED) 10
	$(TSAN) $(BUILD)/tsan/test_faults $(SEED) 1
	$(TSAN) $(BUILD)/tsan/test_threads $(SEED) 10

warnings:
	$(CC) $(FLAGS) -fsyntax-only $(ENGINE_SOURCES) $(wildcard *.c)
	$(CC) $(FLAGS) -U_GNU_SOURCE -fsyntax-only $(wildcard $(ROOT)/tfbridge/ops/*.c)

# Only the engine's calls are wrapped: its objects are joined first, apart from the tests'.
define VARIANT
$(BUILD)/$1/engine/%.o: $(ENGINE)/%.c $(HEADERS)
	@mkdir -p $$(@D)
	@$(CC) $(FLAGS) $(FLAGS_$1) -c $$< -o $$@
$(BUILD)/$1/engine.o: $(ENGINE_SOURCES:$(ENGINE)/%.c=$(BUILD)/$1/engine/%.o) system.c
	@$(LD) -r $(WRAPPED) $$(filter %.o,$$^) -o $$@
$(BUILD)/$1/%.o: %.c $(HEADERS) $(wildcard *.h)
	@mkdir -p $$(@D)
	@$(CC) $(FLAGS) $(FLAGS_$1) -c $$< -o $$@
$(addprefix $(BUILD)/$1/,$(basename $(wildcard test_*.c))): %: %.o $(BUILD)/$1/engine.o $(SUPPORT:%.c=$(BUILD)/$1/%.o)
	@$(CC) $(FLAGS_$1) $$^ -lm -ldl -pthread -o $$@
endef
$(foreach variant,asan tsan fast,$(eval $(call VARIANT,$(variant))))
