//! Decodes a kernel into a list of steps. A call is expanded in place, since device code here never recurses.

use crate::decoder::Decoder;
use crate::machine::PARAMETERS;
use crate::module::{Function, Module};
use crate::symbols::{FILE, Register, Storage, Symbols};
use crate::syntax::{Instruction, Operand, Statement};
use crate::warp::Action;
use crate::{Result, instructions};

pub struct Kernel {
    pub name: String,
    path: String,
    /// The range of bytes that each parameter takes in [`crate::Launch::parameters`].
    pub parameters: Vec<std::ops::Range<usize>>,
    pub(crate) steps: Vec<Step>,
    pub(crate) storage: Storage,
}

pub(crate) struct Step {
    pub line: usize,
    pub opcode: String,
    /// A predicate, and the value of it that lets a lane run the step.
    pub guard: Option<(Register, bool)>,
    pub action: Action,
}

/// The label that a called function's `ret` goes to.
const RETURN: &str = "return";

/// A kernel's instructions in order, each with its line and its scope.
struct Listing<'a> {
    module: &'a Module,
    symbols: Symbols<'a>,
    instructions: Vec<(usize, usize, Instruction<'a>)>,
}

impl Kernel {
    pub fn new(module: &Module, name: &str) -> Result<Self> {
        let function =
            module.function(name).ok_or_else(|| format!("{} has no kernel {name}", module.path))?;
        let mut listing = Listing { module, symbols: Symbols::new(module), instructions: Vec::new() };
        let (mut parameters, mut end) = (Vec::new(), 0usize);
        for parameter in &function.parameters {
            let start = end.next_multiple_of(parameter.alignment);
            end = start + parameter.bytes;
            parameters.push(start..end);
            let address = listing.symbols.number(PARAMETERS + start as u64);
            listing.symbols.bind(FILE, parameter.name, address);
        }
        listing.add(function, FILE).map_err(|error| format!("{name} in {}: {error}", module.path))?;

        let Listing { mut symbols, instructions, .. } = listing;
        let mut steps = Vec::new();
        for (line, scope, instruction) in instructions {
            let mut decoder = Decoder::new(&instruction, scope, &mut symbols);
            let guard = instruction.guard.as_ref().map(|guard| decoder.predicate_of(guard)).transpose()?;
            // An instruction that we do not know is an error only if it runs. CUTLASS's asserts call the C
            // library.
            let action =
                instructions::decode(decoder).unwrap_or_else(|error| Box::new(move |_| Err(error.clone())));
            steps.push(Step { line, opcode: instruction.opcode.into(), guard, action });
        }
        Ok(Self { name: name.into(), path: module.path.clone(), parameters, steps, storage: symbols.storage })
    }

    /// Returns a step's file, line and opcode, for an error message.
    pub(crate) fn locate(&self, step: usize) -> String {
        format!("{}:{} ({})", self.path, self.steps[step].line, self.steps[step].opcode)
    }
}

impl<'a> Listing<'a> {
    fn add(&mut self, function: Function<'a>, outer: usize) -> Result<()> {
        let mut scope = outer;
        for (line, statement) in function.body {
            match statement {
                Statement::Open => scope = self.symbols.open_scope(scope),
                Statement::Close => scope = self.symbols.parent(scope),
                Statement::Label(name) => self.symbols.add_label(scope, name, self.instructions.len()),
                Statement::Directive(text) => {
                    self.symbols.declare(scope, text).map_err(|error| format!("line {line}: {error}"))?
                }
                Statement::Instruction(Instruction { opcode: "ret", guard, .. }) if outer != FILE => {
                    let operands = vec![Operand::Name(RETURN)];
                    self.instructions.push((line, scope, Instruction { opcode: "bra", guard, operands }));
                }
                Statement::Instruction(instruction) => {
                    if !self.expand_call(&instruction, scope)? {
                        self.instructions.push((line, scope, instruction));
                    }
                }
            }
        }
        Ok(())
    }

    /// If the instruction is `call (results), name, (arguments)` and this file defines the function, appends
    /// the function's body in its place. Returns whether it did.
    fn expand_call(&mut self, instruction: &Instruction<'a>, scope: usize) -> Result<bool> {
        if !instruction.opcode.starts_with("call") || instruction.guard.is_some() {
            return Ok(false);
        }
        let (mut callee, mut passed) = (None, Vec::new());
        for operand in &instruction.operands {
            match operand {
                Operand::Name(name) => callee = self.module.function(name),
                Operand::List(names) => passed.extend(names),
                _ => {}
            }
        }
        let Some(callee) = callee else { return Ok(false) };
        let inner = self.symbols.open_scope(FILE);
        for (own, passed) in callee.results.iter().chain(&callee.parameters).zip(passed) {
            let Operand::Name(name) = passed else { return Ok(false) };
            let address = self.symbols.register(scope, name)?;
            self.symbols.bind(inner, own.name, address);
        }
        self.add(callee, inner)?;
        self.symbols.add_label(inner, RETURN, self.instructions.len());
        Ok(true)
    }
}
