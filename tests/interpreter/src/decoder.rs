//! Reads one instruction's modifiers and operands.
//!
//! Asking for a modifier removes it. A modifier that is left at the end is an error, so none is ignored by
//! accident.

use crate::Result;
use crate::symbols::{Register, Symbols};
use crate::syntax::{Instruction, Operand};
use crate::types::{Rounding, Type};

pub struct Decoder<'a, 'b> {
    /// The `add` of `add.rn.f32`.
    pub mnemonic: &'a str,
    modifiers: Vec<&'a str>,
    operands: &'b [Operand<'a>],
    scope: usize,
    symbols: &'b mut Symbols<'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Space {
    /// A generic address. Global, local, constant and parameter space all map to this variant, because the
    /// interpreter gives their variables generic addresses.
    Generic,
    /// The shared memory of the thread's own block.
    Shared,
    /// The shared memory of any block in the cluster.
    Cluster,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Register,
    pub offset: u64,
}

impl<'a, 'b> Decoder<'a, 'b> {
    pub fn new(instruction: &'b Instruction<'a>, scope: usize, symbols: &'b mut Symbols<'a>) -> Self {
        let mut parts = instruction.opcode.split('.');
        let mnemonic = parts.next().unwrap_or_default();
        Self { mnemonic, modifiers: parts.collect(), operands: &instruction.operands, scope, symbols }
    }

    pub fn finish(&self) -> Result<()> {
        self.modifiers
            .first()
            .map_or(Ok(()), |left| Err(format!("the interpreter does not know .{left} here")))
    }

    pub fn unknown<T>(&self) -> Result<T> {
        Err("the interpreter does not know this instruction".into())
    }

    /// Removes the first modifier for which `read` returns a value, and returns that value.
    pub fn take<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) = self.modifiers.iter().enumerate().find_map(|(i, own)| Some((i, read(own)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn has(&mut self, modifier: &str) -> bool {
        self.one_of(&[modifier]).is_some()
    }

    pub fn one_of(&mut self, modifiers: &[&str]) -> Option<&'a str> {
        self.take(|own| modifiers.contains(&own).then_some(own))
    }

    /// Takes a modifier that is `prefix` and a number, and returns the number: 4 for `.v4`, if `prefix` is
    /// "v".
    pub fn count(&mut self, prefix: &str) -> Option<usize> {
        self.take(|own| own.strip_prefix(prefix)?.parse().ok())
    }

    pub fn ignore(&mut self, modifiers: &[&str]) {
        self.modifiers.retain(|own| !modifiers.contains(own));
    }

    /// Drops the modifiers that name a cache, a scope or a memory order. They make no difference, because all
    /// threads of the interpreter see every access at once.
    pub fn ignore_memory_order(&mut self) {
        self.modifiers.retain(|own| !own.starts_with("L1") && !own.starts_with("L2"));
        self.ignore(&["nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "cta", "cluster", "gpu", "sys"]);
        self.ignore(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]);
    }

    pub fn ignore_the_rest(&mut self) {
        self.modifiers.clear();
    }

    /// Whether the instruction's first type is a float. The modifier is not removed.
    pub fn is_of_floats(&self) -> bool {
        self.modifiers.iter().find_map(|own| Type::named(own)).is_some_and(|own| own.float.is_some())
    }

    /// Takes the instruction's next type modifier.
    pub fn take_type(&mut self) -> Result<Type> {
        self.take(Type::named).ok_or_else(|| "the interpreter does not know this type".into())
    }

    /// Takes a rounding modifier. `suffix` is "" for `.rn` and the like, and "i" for `.rni` and the others
    /// that round to an integer.
    pub fn rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.take(|own| Rounding::named(own.strip_suffix(suffix)?))
    }

    /// Takes the instruction's next state space, or returns `Generic` if none is left.
    pub fn space(&mut self) -> Space {
        let space = self.take(|own| match own {
            "shared" | "shared::cta" => Some(Space::Shared),
            "shared::cluster" => Some(Space::Cluster),
            "global" | "local" | "const" | "param" => Some(Space::Generic),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    pub fn operand_count(&self) -> usize {
        self.operands.len()
    }

    pub fn register(&mut self, index: usize) -> Result<Register> {
        self.register_of(self.operand(index)?)
    }

    /// The `N` operands from `first` on.
    pub fn registers<const N: usize>(&mut self, first: usize) -> Result<[Register; N]> {
        let mut registers = [0; N];
        for (index, register) in registers.iter_mut().enumerate() {
            *register = self.register(first + index)?;
        }
        Ok(registers)
    }

    /// Returns the registers of a vector operand. A scalar counts as a vector of one.
    pub fn list(&mut self, index: usize) -> Result<Vec<Register>> {
        self.list_of(self.operand(index)?)
    }

    pub fn array<const N: usize>(&mut self, index: usize) -> Result<[Register; N]> {
        self.list(index)?.try_into().map_err(|_| format!("operand {index} must have {N} elements"))
    }

    pub fn number(&self, index: usize) -> Result<u64> {
        match self.operand(index)? {
            Operand::Number(value) => Ok(*value),
            other => Err(format!("{other:?} is not a number")),
        }
    }

    pub fn label(&self, index: usize) -> Result<usize> {
        match self.operand(index)? {
            Operand::Name(name) => self.symbols.label(self.scope, name),
            other => Err(format!("{other:?} is not a label")),
        }
    }

    /// Returns a predicate's register, and the value that counts as true, which is `false` for `!p`.
    pub fn predicate(&mut self, index: usize) -> Result<(Register, bool)> {
        self.predicate_of(self.operand(index)?)
    }

    pub fn predicate_of(&mut self, operand: &Operand<'a>) -> Result<(Register, bool)> {
        match operand {
            Operand::Not(name) => Ok((self.symbols.register(self.scope, name)?, false)),
            _ => Ok((self.register_of(operand)?, true)),
        }
    }

    pub fn address(&mut self, index: usize, space: Space) -> Result<Address> {
        match self.operand(index)? {
            Operand::Address { base, offset, .. } => {
                Ok(Address { space, base: self.register_of(base)?, offset: *offset })
            }
            other => Err(format!("{other:?} is not an address")),
        }
    }

    pub fn coordinates(&mut self, index: usize) -> Result<Vec<Register>> {
        match self.operand(index)? {
            Operand::Address { coordinates: Some(coordinates), .. } => self.list_of(coordinates),
            other => Err(format!("{other:?} has no coordinates")),
        }
    }

    fn operand(&self, index: usize) -> Result<&'b Operand<'a>> {
        self.operands.get(index).ok_or_else(|| format!("operand {index} is missing"))
    }

    fn list_of(&mut self, operand: &Operand<'a>) -> Result<Vec<Register>> {
        match operand {
            Operand::List(elements) => elements.iter().map(|element| self.register_of(element)).collect(),
            scalar => Ok(vec![self.register_of(scalar)?]),
        }
    }

    fn register_of(&mut self, operand: &Operand<'a>) -> Result<Register> {
        match operand {
            Operand::Name(name) => self.symbols.register(self.scope, name),
            Operand::Number(value) => Ok(self.symbols.number(*value)),
            other => Err(format!("{other:?} is not a scalar")),
        }
    }
}
