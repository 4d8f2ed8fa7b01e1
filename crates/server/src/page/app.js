document.getElementById("base").textContent = new URL("v1", location.href).href;
