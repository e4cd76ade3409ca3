# Exports a model, and links it into a program that needs no Python.
#
#   make MODEL=net.onnx FLAGS='--shape x=1x3x224x224 --db tuning.db'
#   ./run input.f32 >output.f32
#
# For another machine: make CC=aarch64-linux-gnu-gcc FLAGS='--target aarch64-neoverse-v1 --threads 4 ...'

MODEL ?= net.onnx
TILEWRIGHT ?= tilewright
CFLAGS ?= -O2 -Wall

run: main.c net.o
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ main.c net.o -pthread -lm

net.o: $(MODEL)
	$(TILEWRIGHT) compile $(MODEL) -o net $(FLAGS)

clean:
	rm -f run net.o net.h

.PHONY: clean
