# Builds the simulator. build_tools/simulator.py runs this, and sets BUILD_DIRECTORY and INCLUDE_FLAGS.
CXXFLAGS := -std=c++20 -O2 -march=native -fvect-cost-model=dynamic -fno-trapping-math -fno-math-errno -fwrapv \
  -fno-strict-aliasing -fPIC -fvisibility=hidden -Wall -MMD -I. -I../ffi $(INCLUDE_FLAGS)
vpath %.cc instructions ../ffi
SOURCES := $(wildcard *.cc instructions/*.cc) program.cc
OBJECTS := $(patsubst %.cc,$(BUILD_DIRECTORY)/%.o,$(notdir $(SOURCES)))

$(BUILD_DIRECTORY)/libsimulator.so: $(OBJECTS)
	$(CXX) -shared $^ -o $@.partial
	mv $@.partial $@

$(BUILD_DIRECTORY)/%.o: %.cc Makefile
	$(CXX) $(CXXFLAGS) -c $< -o $@

-include $(OBJECTS:.o=.d)
