//! Loads the PTX that the build kept. It comes from the same nvcc commands that made the linked objects.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::LazyLock;
use std::{env, fs};

use ptx_interpreter::{Kernel, Module, Result};

use crate::cards::Card;

/// Rewrites the lines of a file of PTX.
pub type Fault = fn(&mut [String]);

thread_local! {
    static DECODED: RefCell<HashMap<(u32, String), Rc<Kernel>>> = RefCell::default();
    static FAULT: Cell<Option<Fault>> = Cell::default();
}

/// Returns the files of PTX that were compiled for this card's target.
pub fn modules(card: Card) -> impl Iterator<Item = &'static Module> {
    static ALL: LazyLock<Vec<(String, Module)>> = LazyLock::new(|| {
        let files =
            env::split_paths(env!("PRIME_KERNELS_PTX")).flat_map(|folder| fs::read_dir(folder).unwrap());
        let read = |file: std::io::Result<fs::DirEntry>| {
            let path = file.unwrap().path();
            let text = fs::read_to_string(&path).unwrap();
            let target = text.lines().find_map(|line| line.strip_prefix(".target ")).unwrap();
            (target.to_owned(), Module::new(&path.to_string_lossy(), &text))
        };
        files.map(read).collect()
    });
    ALL.iter().filter(move |(target, _)| target == card.target().0).map(|(_, module)| module)
}

pub fn kernel(card: Card, name: &str) -> Result<Rc<Kernel>> {
    let key = (card.major, name.to_owned());
    if let Some(kernel) = DECODED.with_borrow(|decoded| decoded.get(&key).cloned()) {
        return Ok(kernel);
    }
    let module = modules(card).find(|module| module.kernels().any(|own| own == name));
    let module = module.ok_or_else(|| format!("the build has no {name} for {}", card.target().0))?;
    let edited = FAULT.get().map(|fault| module.edited(fault));
    let kernel = Rc::new(Kernel::new(edited.as_ref().unwrap_or(module), name)?);
    DECODED.with_borrow_mut(|decoded| decoded.insert(key, kernel.clone()));
    Ok(kernel)
}

/// From now on, this thread runs its kernels with this fault.
pub fn plant(fault: Option<Fault>) {
    DECODED.take();
    FAULT.set(fault);
}
