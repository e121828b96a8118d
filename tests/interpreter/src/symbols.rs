//! The names in a kernel, and the register that holds each.
//!
//! Numbers, special registers and the addresses of variables get registers too, which are filled when a warp
//! starts. So an instruction has only one kind of operand to read.

use std::collections::{HashMap, HashSet};

use crate::machine::{CONSTANTS, RESERVED_SHARED_BYTES};
use crate::module::Module;
use crate::syntax::{self, Operand, Variable};
use crate::{Result, ensure};

pub type Register = usize;

/// What a register holds when its warp starts.
pub enum Initial {
    Number(u64),
    /// A special register, such as `%tid.x`.
    Special(String),
    /// The address of this offset in the block's shared memory.
    Shared(usize),
    DynamicShared,
    /// The address of this offset in the thread's local memory.
    Local(usize),
}

/// The storage that a kernel's names need.
#[derive(Default)]
pub struct Storage {
    pub registers: usize,
    pub initial: Vec<(Register, Initial)>,
    static_shared_bytes: usize,
    dynamic_shared_alignment: usize,
    pub local_bytes: usize,
    /// The bytes of the file's variables in global or constant memory. Kernels may only read them, which is
    /// enough because ours are all tables.
    pub constants: Vec<u8>,
}

impl Storage {
    pub fn dynamic_shared_offset(&self) -> usize {
        (RESERVED_SHARED_BYTES + self.static_shared_bytes)
            .next_multiple_of(self.dynamic_shared_alignment.max(1))
    }
}

/// The names and labels that are declared within one pair of braces.
#[derive(Default)]
struct Scope<'a> {
    parent: Option<usize>,
    names: HashMap<&'a str, Register>,
    /// The `%r` of each `.reg .b32 %r<9>`. A register of such a family is allocated when an instruction first
    /// names it.
    families: HashSet<&'a str>,
    labels: HashMap<&'a str, usize>,
}

pub struct Symbols<'a> {
    module: &'a Module,
    scopes: Vec<Scope<'a>>,
    numbers: HashMap<u64, Register>,
    pub storage: Storage,
}

/// The scope that encloses all others.
pub const FILE: usize = 0;

impl<'a> Symbols<'a> {
    pub fn new(module: &'a Module) -> Self {
        Self { module, scopes: vec![Scope::default()], numbers: HashMap::new(), storage: Storage::default() }
    }

    pub fn open_scope(&mut self, parent: usize) -> usize {
        self.scopes.push(Scope { parent: Some(parent), ..Scope::default() });
        self.scopes.len() - 1
    }

    pub fn parent(&self, scope: usize) -> usize {
        self.scopes[scope].parent.unwrap_or(FILE)
    }

    pub fn bind(&mut self, scope: usize, name: &'a str, register: Register) {
        self.scopes[scope].names.insert(name, register);
    }

    pub fn add_label(&mut self, scope: usize, name: &'a str, step: usize) {
        self.scopes[scope].labels.insert(name, step);
    }

    /// Handles a directive in a function's body, which usually declares registers or a variable.
    pub fn declare(&mut self, scope: usize, directive: &'a str) -> Result<()> {
        let mut words = directive.split([' ', '\t', '\n', ',']).filter(|word| !word.is_empty());
        match words.next().unwrap_or_default() {
            ".pragma" => {}
            ".reg" => {
                for name in words.filter(|word| !word.starts_with('.')) {
                    if let Some((family, _)) = name.split_once('<') {
                        self.scopes[scope].families.insert(family);
                    } else {
                        let register = self.allocate(None);
                        self.bind(scope, name, register);
                    }
                }
            }
            _ => _ = self.add_variable(scope, directive)?,
        }
        Ok(())
    }

    pub fn label(&self, scope: usize, name: &str) -> Result<usize> {
        let step = self.outwards(scope).find_map(|scope| self.scopes[scope].labels.get(name).copied());
        step.ok_or_else(|| format!("there is no label {name}"))
    }

    pub fn number(&mut self, value: u64) -> Register {
        if !self.numbers.contains_key(&value) {
            let register = self.allocate(Some(Initial::Number(value)));
            self.numbers.insert(value, register);
        }
        self.numbers[&value]
    }

    pub fn register(&mut self, scope: usize, name: &'a str) -> Result<Register> {
        let family = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let owner = self.outwards(scope).find(|&scope| {
            self.scopes[scope].names.contains_key(name) || self.scopes[scope].families.contains(family)
        });
        if let Some(&register) = owner.and_then(|scope| self.scopes[scope].names.get(name)) {
            return Ok(register);
        }
        if let Some(declaration) = self.module.declaration(name) {
            return self.add_variable(FILE, declaration);
        }
        let register = match name {
            // `_` takes the results that nobody wants.
            _ if owner.is_some() || name == "_" => self.allocate(None),
            _ if name.starts_with('%') || name == "WARP_SZ" => {
                self.allocate(Some(Initial::Special(name.into())))
            }
            _ => return Err(format!("{name} is not declared")),
        };
        self.bind(owner.unwrap_or(FILE), name, register);
        Ok(register)
    }

    fn add_variable(&mut self, scope: usize, declaration: &'a str) -> Result<Register> {
        let variable =
            syntax::variable(declaration).ok_or_else(|| format!("unknown directive {declaration}"))?;
        let (storage, Variable { bytes, alignment, .. }) = (&mut self.storage, &variable);
        let place = |used: &mut usize| {
            *used = used.next_multiple_of(*alignment) + bytes;
            *used - bytes
        };
        let initial = if declaration.contains(".shared") && *bytes == 0 {
            storage.dynamic_shared_alignment = storage.dynamic_shared_alignment.max(*alignment);
            Initial::DynamicShared
        } else if declaration.contains(".shared") {
            Initial::Shared(RESERVED_SHARED_BYTES + place(&mut storage.static_shared_bytes))
        } else if declaration.starts_with(".local") || declaration.starts_with(".param") {
            Initial::Local(place(&mut storage.local_bytes))
        } else {
            let offset = place(&mut storage.constants.len());
            storage.constants.resize(offset, 0);
            storage.constants.extend(initial_bytes(&variable)?);
            Initial::Number(CONSTANTS + offset as u64)
        };
        let register = self.allocate(Some(initial));
        self.bind(scope, variable.name, register);
        Ok(register)
    }

    fn allocate(&mut self, initial: Option<Initial>) -> Register {
        let register = self.storage.registers;
        self.storage.registers += 1;
        self.storage.initial.extend(initial.map(|initial| (register, initial)));
        register
    }

    fn outwards(&self, scope: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(scope), |&scope| self.scopes[scope].parent)
    }
}

fn initial_bytes(variable: &Variable) -> Result<Vec<u8>> {
    let values = match &variable.initializer {
        Some(Operand::List(values)) => values.as_slice(),
        other => other.as_slice(),
    };
    let mut bytes = Vec::new();
    for value in values {
        let Operand::Number(value) = value else { return Err(format!("{value:?} is not a number")) };
        bytes.extend(&value.to_le_bytes()[..variable.element_bytes]);
    }
    ensure!(bytes.len() <= variable.bytes, "{} has too many values", variable.name);
    bytes.resize(variable.bytes, 0);
    Ok(bytes)
}
