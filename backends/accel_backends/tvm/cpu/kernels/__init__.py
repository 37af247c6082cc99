"""TensorIR kernel templates for the CPU, written once over an `InstructionSet`."""
